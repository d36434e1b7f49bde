#!lua
-- Applies one shard's write batch atomically. Returns 1, or 0 if the fencing token has changed.
-- The shebang makes Redis reject the whole script, not a part of it, when it is out of memory.
-- KEYS: the shard's state hash, then the key of each command.
-- ARGV: the expected token, the next token, then each command's name, argument count, arguments.
local token = redis.call('HGET', KEYS[1], 'token')
if token == ARGV[2] then return 1 end  -- a retry of a write that was applied
if token ~= ARGV[1] then return 0 end
local name_index = 3
for key_index = 2, #KEYS do
  local last_index = name_index + 1 + tonumber(ARGV[name_index + 1])
  redis.call(ARGV[name_index], KEYS[key_index], unpack(ARGV, name_index + 2, last_index))
  name_index = last_index + 1
end
redis.call('HSET', KEYS[1], 'token', ARGV[2])
return 1
