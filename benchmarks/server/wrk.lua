-- For one wrk thread. Arguments: a file of whole HTTP requests, each after a line with its length,
-- and optionally how many should arrive in a second.

local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds; long nanoseconds; } moment;
  int clock_gettime(int clock, moment *now);
]])
local MONOTONIC, moment = 1, ffi.new("moment")
local requests, sent = {}, 0

local function milliseconds()
  ffi.C.clock_gettime(MONOTONIC, moment)
  return tonumber(moment.seconds) * 1e3 + tonumber(moment.nanoseconds) / 1e6
end

function init(arguments)
  local file = assert(io.open(arguments[1], "rb"))
  for length in file:lines() do
    requests[#requests + 1] = file:read(tonumber(length))
  end
  local rate, due = tonumber(arguments[2]), nil
  if rate then
    math.randomseed(1)
    -- A free connection takes the next arrival of one Poisson process, so that a slow reply does
    -- not hold back later requests.
    function delay()
      local now = milliseconds()
      due = (due or now) - math.log(1 - math.random()) * 1e3 / rate
      return math.max(0, math.floor(due - now))
    end
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"replies": %d, "seconds": %f, "refused": %d, "lost": %d, "p50_us": %d, "p99_us": %d}',
    summary.requests, summary.duration / 1e6, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50), latency:percentile(99)
  ))
end
