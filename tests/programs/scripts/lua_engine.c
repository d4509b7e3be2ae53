// A program with any version of Lua linked in. It runs a script with one argument.
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdio.h>

#include "native_calls.c"

static lua_State *main_state;

// Programs often give their own functions names that look like Lua's.
static int lua_spin(lua_State *state)
{
	spin(lua_tointeger(state, 1));
	return 0;
}

static int engine_crash(lua_State *state)
{
	write_to_null(lua_gettop(state));
	return 0;
}

// Calls a function without protection, on the main state even from a coroutine.
static int engine_dispatch(lua_State *state)
{
	lua_xmove(state, main_state, 1);
	lua_call(main_state, 0, 0);
	return 0;
}

int main(int count, char **arguments)
{
	main_state = luaL_newstate();
	luaL_openlibs(main_state);
	lua_register(main_state, "spin", lua_spin);
	lua_register(main_state, "crash", engine_crash);
	lua_register(main_state, "dispatch", engine_dispatch);
	int failure = count != 3 || luaL_loadfile(main_state, arguments[1]);
	if (!failure) {
		lua_pushstring(main_state, arguments[2]);
		failure = lua_pcall(main_state, 1, 0, 0);
	}
	if (failure)
		puts(lua_tostring(main_state, -1));
	return failure;
}
