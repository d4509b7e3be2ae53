// Runs a command in a Landlock domain. It forbids only what no test does, so all that changes is
// that processes outside the domain cannot be debugged.
#include <linux/landlock.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **words)
{
	struct landlock_ruleset_attr rules = { .handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_BLOCK };
	int domain = syscall(SYS_landlock_create_ruleset, &rules, sizeof(rules), 0);
	if (count > 1 && domain >= 0 && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
	    !syscall(SYS_landlock_restrict_self, domain, 0))
		execvp(words[1], words + 1);
	perror("landlocked");
	return 125;
}
