#!lua flags=no-writes
-- Runs one read command on one shard. Returns nil if the shard's fencing token has changed.
-- KEYS: the shard's state hash, then the command's keys.
-- ARGV: the expected token, or "" to accept any; the command's name; its other arguments.
if ARGV[1] ~= '' and ARGV[1] ~= redis.call('HGET', KEYS[1], 'token') then return false end
local command = {ARGV[2], unpack(KEYS, 2)}
for index = 3, #ARGV do command[#command + 1] = ARGV[index] end
return redis.call(unpack(command))
