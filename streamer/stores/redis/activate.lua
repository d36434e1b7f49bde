-- Sets the deployment pointer and returns 1, or returns 0 if a later load has started.
-- KEYS: the generation of the latest load, the deployment pointer.
-- ARGV: this load's generation, the encoded deployment.
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[2], ARGV[2])
return 1
