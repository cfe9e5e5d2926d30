-- Runs a batch of calls, each all or nothing. It is the twin of `limit::run`, and `script.rs` speaks to it.
--
-- KEYS     every counter in the batch, once
-- ARGV[1]  the distinct plans, packed as PLAN
-- ARGV[2]  for each step: its plan's number, plus 32768 on a call's last step; its key's number (2 bytes each);
--          and, for permits, a 14-byte token
-- ARGV[3]  the time in microseconds, if it is not to be Redis's own
-- Reply    the time (7 bytes), then for each step a byte (1: it fitted; 2: its state was unreadable) and a record
--
-- Integers are big-endian, and below 2^53.

local byte, call, unpack_bytes = string.byte, redis.call, struct.unpack

local PLAN = '>BBBI7BI7I7I7I7I7I7I7'
local METERS = { 'bucket', 'fixed_window', 'sliding_window', 'log', 'permits' }
local FIRST_LOG, PERMITS = 4, 5
local FLAGS = { [true] = { [true] = '\3', [false] = '\1' }, [false] = { [true] = '\2', [false] = '\0' } }
-- Lua's `unpack` fails at 8,000 values.
local MGET_KEYS = 4000

---@type number
local now = tonumber(ARGV[3]) or 0
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

---@type Plan[]
local plans = {}
local has_records = false
do
  local packed, at = ARGV[1], 1
  while at <= #packed do
    local meter, shadow, on_pass, pass_amount, on_deny, deny_amount, bound, fraction, period, a, b, c, after =
      unpack_bytes(PLAN, packed, at)
    has_records = has_records or meter < FIRST_LOG
    local shape = meter < FIRST_LOG and require('record') or require('log')
    plans[#plans + 1] = {
      read = shape[METERS[meter]].read, write = shape[METERS[meter]].write, permits = meter == PERMITS,
      shadow = shadow == 1, on_pass = on_pass, pass_amount = pass_amount, on_deny = on_deny, deny_amount = deny_amount,
      room = bound - 1, room_fraction = fraction, period = period, a = a, b = b, c = c,
    }
    at = after
  end
end

---@type (string|false)[]
local records = {}
if has_records then
  records = call('MGET', unpack(KEYS, 1, math.min(#KEYS, MGET_KEYS)))
  for first = MGET_KEYS + 1, #KEYS, MGET_KEYS do
    for offset, record in ipairs(call('MGET', unpack(KEYS, first, math.min(#KEYS, first + MGET_KEYS - 1)))) do
      records[first + offset - 1] = record
    end
  end
end

-- The expiry of each changed record. They are written last, once each, however many calls changed them.
---@type table<integer, number>
local changed = {}
-- Reused from call to call, since a new table for each step would cost more than the step.
---@type Counter[]
local counters = {}
local reply, replied = { struct.pack('>I7', now) }, 1
local steps, at, count, passed = ARGV[2], 1, 0, true
local size = #steps
while at <= size do
  local plan_high, plan_low, key_high, key_low = byte(steps, at, at + 3)
  local plan, number = plans[plan_high % 128 * 256 + plan_low], key_high * 256 + key_low
  at, count = at + 4, count + 1
  local counter = counters[count]
  if not counter then
    counter = { plan = plan, number = number, fits = false, unreadable = false, expires = 0, time = 0, used = 0 }
    counters[count] = counter
  end
  counter.plan, counter.number, counter.unreadable = plan, number, false
  if plan.permits then
    counter.token, at = steps:sub(at, at + 13), at + 14
  end
  counter.fits = plan.read(counter, plan, now, records[number])
  passed = passed and (counter.fits or plan.shadow)

  if plan_high >= 128 then
    for index = 1, count do
      counter = counters[index]
      plan = counter.plan
      local effect, amount = plan.on_deny, plan.deny_amount
      if passed and counter.fits then
        effect, amount = plan.on_pass, plan.pass_amount
      end
      local record, expires = plan.write(counter, plan, now, effect, amount)
      if expires then
        records[counter.number], changed[counter.number] = record, expires
      end
      reply[replied + 1], reply[replied + 2] = FLAGS[counter.fits][counter.unreadable], record
      replied = replied + 2
    end
    count, passed = 0, true
  end
end

local deadline = require('common').deadline
for number, expires in pairs(changed) do
  if expires > 0 then
    call('SET', KEYS[number], records[number], 'PXAT', deadline(expires))
  else
    call('DEL', KEYS[number])
  end
end
return table.concat(reply)
