-- Buckets and windows, whose whole state is one record in a string key. Twin of `limit/bucket.rs` and `window.rs`.

local common = require('common')
local ADD, REMOVE, RECORD = common.ADD, common.REMOVE, common.RECORD
local fmod, min, pack, unpack_bytes = math.fmod, math.min, struct.pack, struct.unpack

local RECORD_BYTES = 35
local MAX_USED, END_OF_TIME = 4e15, 9e15
-- Below this, `%` and `/` on integers are exact.
local EXACT = 2 ^ 52

---(a * b + c) / m and its remainder, exact while the quotient is below 2^53. `m` is below 2^51.
---@param a number
---@param b number
---@param c number
---@param m number
---@return number quotient, number remainder
local function divide(a, b, c, m)
  local sum = a * b + c
  if sum < EXACT then
    local remainder = sum % m
    return (sum - remainder) / m, remainder
  end
  -- Long multiplication, one bit of the smaller factor at a time, with every term kept as a quotient and a remainder.
  if a > b then
    a, b = b, a
  end
  local remainder, term_remainder = fmod(c, m), fmod(b, m)
  local quotient, term = (c - remainder) / m, (b - term_remainder) / m
  while a > 0 do
    if a % 2 == 1 then
      a, quotient, remainder = a - 1, quotient + term, remainder + term_remainder
      if remainder >= m then
        quotient, remainder = quotient + 1, remainder - m
      end
    end
    a, term, term_remainder = a / 2, term * 2, term_remainder * 2
    if term_remainder >= m then
      term, term_remainder = term + 1, term_remainder - m
    end
  end
  return quotient, remainder
end

---A record's five fields, or nothing if it is absent, expired or unreadable.
---@param counter Counter
---@param record string|false|nil
---@param now number
---@param is_bucket boolean
---@return number? expires, number time, number used, number part, number scale
local function fields(counter, record, now, is_bucket)
  if record and #record == RECORD_BYTES then
    local expires, time, used, part, scale = unpack_bytes(RECORD, record)
    if expires <= now then
      return nil, 0, 0, 0, 0
    end
    local sound = is_bucket and part < scale and scale < EXACT / 2 or not is_bucket and scale == 0 and part <= MAX_USED
    if sound and expires <= END_OF_TIME and time <= expires and used <= MAX_USED then
      return expires, time, used, part, scale
    end
  end
  counter.unreadable = record and true or false
  return nil, 0, 0, 0, 0
end

local bucket = {}

---@param counter Counter
---@param plan Plan
---@param now number
---@param record string|false|nil
---@return boolean fits
function bucket.read(counter, plan, now, record)
  local expires, at, used, fraction, scale = fields(counter, record, now, true)
  if expires then
    local period = plan.period
    if scale ~= period then
      fraction = divide(fraction, period, scale - 1, scale)
      if fraction == period then
        used, fraction = used + 1, 0
      end
    end
    if now > at then
      local drained, drained_fraction = divide(now - at, plan.a, 0, period)
      at, used, fraction = now, used - drained, fraction - drained_fraction
      if fraction < 0 then
        used, fraction = used - 1, fraction + period
      end
      if used < 0 then
        used, fraction = 0, 0
      end
    end
  else
    expires, at = 0, now
  end
  counter.expires, counter.time, counter.used, counter.part = expires, at, used, fraction
  return used < plan.room or used == plan.room and fraction <= plan.room_fraction
end

---@param counter Counter
---@param plan Plan
---@param effect integer
---@param amount number
---@return string record, number? expires set if the record is to be stored
function bucket.write(counter, plan, _, effect, amount)
  local at, used, fraction = counter.time, counter.used, counter.part or 0
  if effect == ADD then
    local ceiling = plan.b
    if used + amount < ceiling then
      used = used + amount
    elseif used < ceiling then
      used, fraction = ceiling, 0
    end
  elseif effect == REMOVE and counter.expires > 0 then
    used = used - amount
    if used < 0 then
      used, fraction = 0, 0
    end
  else
    return pack(RECORD, counter.expires, at, used, fraction, plan.period)
  end
  local expires = 0
  if used > 0 or fraction > 0 then
    expires = at + divide(used, plan.period, fraction + plan.a - 1, plan.a)
    if expires > END_OF_TIME then
      expires = END_OF_TIME
    end
  end
  return pack(RECORD, expires, at, used, fraction, plan.period), expires
end

---@param counter Counter
---@param effect integer
---@param amount number
---@param lingers number how long the count matters after the window ends
---@return string record, number? expires set if the record is to be stored
local function write_window(counter, effect, amount, lingers)
  local ends, used, previous = counter.time, counter.used, counter.part or 0
  if effect == ADD then
    used = min(used + amount, MAX_USED)
  elseif effect == REMOVE and counter.expires > 0 then
    used = used - amount
    if used < 0 then
      used, previous = 0, math.max(previous + used, 0)
    end
  else
    return pack(RECORD, counter.expires, ends, used, previous, 0)
  end
  local expires = used > 0 and ends + lingers or previous > 0 and ends or 0
  return pack(RECORD, expires, ends, used, previous, 0), expires
end

local fixed_window = {}

---@param counter Counter
---@param plan Plan
---@param now number
---@param record string|false|nil
---@return boolean fits
function fixed_window.read(counter, plan, now, record)
  local expires, ends, used = fields(counter, record, now, false)
  if not expires or now >= ends then
    expires, used = 0, 0
    ends = plan.a > now and plan.a or plan.b > now and plan.b or plan.c > now and plan.c
      or now - fmod(now, plan.period) + plan.period
  end
  counter.expires, counter.time, counter.used, counter.part = expires, ends, used, 0
  return used <= plan.room
end

---@param counter Counter
---@param effect integer
---@param amount number
---@return string record, number? expires
function fixed_window.write(counter, _, _, effect, amount)
  return write_window(counter, effect, amount, 0)
end

local sliding_window = {}

---@param counter Counter
---@param plan Plan
---@param now number
---@param record string|false|nil
---@return boolean fits
function sliding_window.read(counter, plan, now, record)
  local period = plan.period
  local expires, ends, used, previous = fields(counter, record, now, false)
  if not expires then
    expires, ends = 0, now - fmod(now, period) + period
  elseif now >= ends then
    ends, used, previous = ends + period, 0, min(used, plan.a)
  end
  counter.expires, counter.time, counter.used, counter.part = expires, ends, used, previous
  if previous > 0 and ends > now then
    used = used + divide(previous, min(ends - now, period), period - 1, period)
  end
  return used <= plan.room
end

---@param counter Counter
---@param plan Plan
---@param effect integer
---@param amount number
---@return string record, number? expires
function sliding_window.write(counter, plan, _, effect, amount)
  return write_window(counter, effect, amount, plan.period)
end

return { bucket = bucket, fixed_window = fixed_window, sliding_window = sliding_window }
