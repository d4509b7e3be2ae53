// Embeds LuaJIT. It runs the script in its first argument, which may call `back(f)` to have C call
// the Lua function `f`.
#include <lauxlib.h>
#include <lualib.h>
#include <stdio.h>

static int __attribute__((noinline)) back(lua_State *state) {
    lua_call(state, 0, 1);
    return 1;
}

static int __attribute__((noinline)) run_script(lua_State *state, const char *script) {
    int status = luaL_loadstring(state, script) || lua_pcall(state, 0, 0, 0);
    if (status) fprintf(stderr, "%s\n", lua_tostring(state, -1));
    return status;
}

int main(int count, char **arguments) {
    lua_State *state = luaL_newstate();
    luaL_openlibs(state);
    lua_register(state, "back", back);
    int status = count < 2 || run_script(state, arguments[1]);
    lua_close(state);
    return status;
}
