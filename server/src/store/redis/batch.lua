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
-- Meters 4 and 5 are logs, of charges and of permits.
local METERS = { 'bucket', 'fixed_window', 'sliding_window' }
local PERMITS = 5
-- Lua's `unpack` fails at 8,000 values.
local MOST_ARGUMENTS = 4000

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
    local plan = {
      now = now, permits = meter == PERMITS, shadow = shadow == 1, room = bound - 1, room_fraction = fraction,
      on_pass = on_pass, pass_amount = pass_amount, on_deny = on_deny, deny_amount = deny_amount,
      period = period, a = a, b = b, c = c,
    }
    if METERS[meter] then
      has_records, plan.step = true, require('record')[METERS[meter]](plan)
    end
    plans[#plans + 1], at = plan, after
  end
end

---@type (string|false)[]
local records = {}
if has_records then
  records = call('MGET', unpack(KEYS, 1, math.min(#KEYS, MOST_ARGUMENTS)))
  for first = MOST_ARGUMENTS + 1, #KEYS, MOST_ARGUMENTS do
    for offset, record in ipairs(call('MGET', unpack(KEYS, first, math.min(#KEYS, first + MOST_ARGUMENTS - 1)))) do
      records[first + offset - 1] = record
    end
  end
end

-- Changed records are written last, once each, however many calls changed them.
---@type table<integer, number>
local changed = {}
-- The current call's steps so far: their plans, keys and fit, and a record's new expiry or a log that has been read.
local call_plans, call_keys, call_fits, call_results = {}, {}, {}, {}
local reply, replied = { struct.pack('>I7', now) }, 1
local steps, at, count, passed, logs = ARGV[2], 1, 0, true, nil
local size = #steps
while at <= size do
  local plan_high, plan_low, key_high, key_low = byte(steps, at, at + 3)
  local plan, key = plans[plan_high % 128 * 256 + plan_low], key_high * 256 + key_low
  local step = plan.step
  local fits, unreadable, record, result
  at, count = at + 4, count + 1
  -- A record's step changes nothing in Redis, so it is taken at once, as if the rest of the call will fit too.
  if step then
    local stored = records[key]
    if stored or not passed then
      fits, unreadable, record, result = step(stored, passed)
    else
      -- A counter that is full again has expired, so most calls find none, and all of those come to the same.
      local fresh = plan.fresh or { step(false, true) }
      plan.fresh, fits, record, result = fresh, fresh[1], fresh[3], fresh[4]
    end
  else
    logs = logs or require('log')
    result = logs.read(KEYS[key], plan, plan.permits and steps:sub(at, at + 13) or '')
    fits, unreadable, at = result.used <= plan.room, result.unreadable, plan.permits and at + 14 or at
  end
  passed = passed and (fits or plan.shadow)
  call_plans[count], call_keys[count], call_fits[count], call_results[count] = plan, key, fits, result or false
  reply[replied + 2 * count - 1] = unreadable and (fits and '\3' or '\2') or fits and '\1' or '\0'
  reply[replied + 2 * count] = record or ''

  if plan_high >= 128 then
    for index = 1, count do
      plan, key, result, replied = call_plans[index], call_keys[index], call_results[index], replied + 2
      if logs and not plan.step then
        reply[replied] = logs.write(result, passed and call_fits[index])
      else
        if not passed and call_fits[index] then
          reply[replied], result = select(3, plan.step(records[key], false))
        end
        if result then
          records[key], changed[key] = reply[replied], result
        end
      end
    end
    count, passed = 0, true
  end
end

-- One MSET and a PEXPIREAT each cost less than a SET each. An expiry of 0 deletes its key.
local deadline, names, written, length = require('common').deadline, KEYS, {}, 0
for key = 1, #names do
  if changed[key] then
    written[length + 1], written[length + 2], length = names[key], records[key], length + 2
  end
end
for first = 1, length, MOST_ARGUMENTS do
  call('MSET', unpack(written, first, math.min(length, first + MOST_ARGUMENTS - 1)))
end
for key = 1, #names do
  if changed[key] then
    call('PEXPIREAT', names[key], deadline(changed[key]))
  end
end
return table.concat(reply)
