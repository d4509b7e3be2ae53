// A program with Python linked in. It runs a script with its arguments.
#include <Python.h>

__attribute__((noinline)) static int run_script(int count, char **arguments)
{
	PyConfig config;
	PyConfig_InitPythonConfig(&config);
	config.parse_argv = 0;
	PyConfig_SetBytesString(&config, &config.program_name, "/usr/bin/python3");
	PyConfig_SetBytesArgv(&config, count, arguments);
	Py_InitializeFromConfig(&config);
	return PyRun_SimpleFile(fopen(arguments[0], "r"), arguments[0]) != 0;
}

int main(int count, char **arguments)
{
	exit(run_script(count - 1, arguments + 1));
}
