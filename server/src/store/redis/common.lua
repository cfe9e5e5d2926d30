-- What every state shape shares.

---A step without its key, shared by all the steps of a batch that are alike.
---@class Plan
---@field read fun(counter: Counter, plan: Plan, now: number, record: string|false|nil): boolean
---@field write fun(counter: Counter, plan: Plan, now: number, effect: integer, amount: number): string, number?
---@field permits boolean
---@field shadow boolean
---@field on_pass integer
---@field pass_amount number
---@field on_deny integer
---@field deny_amount number
---@field room number the most usage at which the step fits, or -1
---@field room_fraction number
---@field period number for a bucket, the microseconds in which `a` tokens drain
---@field a number a bucket's tokens, a sliding window's limit, or the first of three calendar ends
---@field b number a bucket's ceiling, or the second calendar end
---@field c number the third calendar end

---A counter between a step's `read` and its `write`.
---@class Counter
---@field plan Plan
---@field number integer its place in KEYS
---@field fits boolean
---@field unreadable boolean
---@field expires number
---@field used number
---@field time number when a bucket's level was true, or when a window ends
---@field part? number a bucket's fraction, or the previous window's count
---@field token? string a digest of a permit's name (8 bytes), and a nonce (6 bytes)
---@field page? string[] a log's first members
---@field size? integer a log's entries, expired or not
---@field first? integer the rank of a log's first live entry, from 1
---@field total? number the running total of a log's last entry

local format = string.format

return {
  ADD = 1,
  REMOVE = 2,
  RENEW = 3,

  -- bucket: expires, at, whole tokens, fraction, scale
  -- window: expires, ends, used, previous, 0
  -- log, in replies only: expires, admits at, used, held, 0
  RECORD = '>I7I7I7I7I7',

  ---Milliseconds, rounded up, as text: Redis formats a number argument more slowly.
  ---@param expires number
  ---@return string
  deadline = function(expires)
    return format('%d', (expires + 999) / 1000)
  end,
}
