// Forks; the child spins, then executes argv[2]. With "thread", its second thread does both.
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"

KEEP void *before_exec(void *program) {
    burn(0.2);
    execl(program, program, NULL);
    _exit(1);
}

int main(int argc, char **argv) {
    int status;
    if (fork()) return wait(&status) < 0 || status != 0;
    if (strcmp(argv[1], "thread")) before_exec(argv[2]);
    pthread_t thread;
    pthread_create(&thread, NULL, before_exec, argv[2]);
    pause();
}
