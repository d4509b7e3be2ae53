-- Lua scenes with a known answer, for any version. The argument is a scene.
local scenes = {}
local dispatch = dispatch or function(call) call() end
local resumers = {}

-- Prints the caller's frames as the interpreter sees them, with those of the resuming coroutines.
local function traceback()
  local frames = {}
  local function add(describe, level)
    while describe(level) do
      local info = describe(level)
      if info.currentline > 0 then
        local file = info.source:sub(2)
        frames[#frames + 1] = ('["%s:%d", "%s", %d]'):format(file, info.linedefined, file, info.currentline)
      end
      level = level + 1
    end
  end
  add(function(level) return (debug.getinfo(level, "Sl")) end, 4)
  for index = #resumers, 1, -1 do
    frames[#frames + 1] = resumers[index]
  end
  return table.concat(frames, ", ")
end

local function announce(frames)
  io.write('stack {"frames": [', frames, "]}\nready\n")
  io.flush()
end

local function nested(stop)
  local lazy = setmetatable({}, { __index = function(_, ...)
    local result = (announce(traceback()) or stop())
    return result
  end })
  local resume = coroutine.wrap(function()
    -- Only from 5.2 on can a coroutine yield inside a protected call, which then has no native frame.
    local _ = pcall(function()
      if _VERSION ~= "Lua 5.1" or jit then coroutine.yield() end
      table.sort({ 1, 2 }, function()
        local value = lazy.field
        os.exit(value and 0 or 1)
      end)
    end)
  end)
  for round = 1, 2 do
    resumers[1] = nil; resumers[1] = traceback(); resume()
  end
end

function scenes.points()
  dispatch(function()
    nested(io.read)
  end)
end

function scenes.crash()
  nested(crash)
end

local function heavy(count)
  local total = 0
  for i = 1, count do
    total = total + i % 7
  end
  return total
end

local function light(count)
  local total = 0
  for i = 1, count do
    total = total + i % 7
  end
  return total
end

local function fibonacci(n)
  if n < 2 then return n end
  return fibonacci(n - 1) + fibonacci(n - 2)
end

-- Prints the CPU time of each part by the process's own clock.
function scenes.split()
  local in_coroutine = coroutine.wrap(function()
    while true do
      dispatch(function() light(100000) end)
      coroutine.yield()
    end
  end)
  local parts = {
    [heavy] = function() heavy(300000) end,
    [light] = in_coroutine,
    [fibonacci] = function() fibonacci(22) end,
  }
  local times = {}
  while os.clock() < 0.8 do
    for counted, part in pairs(parts) do
      local start = os.clock()
      part()
      times[counted] = (times[counted] or 0) + os.clock() - start
    end
  end
  local fields = {}
  for counted, time in pairs(times) do
    local info = debug.getinfo(counted, "S")
    fields[#fields + 1] = ('"%s:%d": %f'):format(info.source:sub(2), info.linedefined, time)
  end
  print("times {" .. table.concat(fields, ", ") .. "}")
end

function scenes.interpreted_split()
  jit.off()
  scenes.split()
end

function scenes.native()
  local function in_script() spin(100000) end
  dispatch(function() in_script() end)
end

scenes[...]()
