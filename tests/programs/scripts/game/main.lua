-- A LÖVE game that moves, sorts and draws particles for three seconds.
local particles = {}
for index = 1, 5000 do
  particles[index] = { x = math.random(300), y = math.random(200), angle = math.random() }
end

local move = coroutine.wrap(function(seconds)
  while true do
    for _, it in ipairs(particles) do
      it.angle = it.angle + seconds
      it.x, it.y = (it.x + math.cos(it.angle)) % 300, (it.y + math.sin(it.angle)) % 200
    end
    seconds = coroutine.yield()
  end
end)

function love.update(seconds)
  move(seconds)
  table.sort(particles, function(a, b) return a.y < b.y end)
  if love.timer.getTime() > 3 then love.event.quit() end
end

function love.draw()
  for index = 1, 300 do
    love.graphics.circle("fill", particles[index].x, particles[index].y, 10)
  end
end
