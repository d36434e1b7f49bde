-- Replaces a shard's public lists with those that a load has staged. Idempotent.
-- KEYS: the staging marker, the staged user lists, the staged popular list, then the public keys
-- of those two.
if redis.call('DEL', KEYS[1]) == 0 then return end
for staged_index = 2, 3 do
  local public_key = KEYS[staged_index + 2]
  redis.call('UNLINK', public_key)
  if redis.call('EXISTS', KEYS[staged_index]) == 1 then
    redis.call('RENAME', KEYS[staged_index], public_key)
  end
end
