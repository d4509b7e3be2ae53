// A Tracy client that is not Tracy's. It waits for a server of PROTOCOL, sends it FILE, and exits
// once the server hangs up. With "stock", it also looks like Tracy's own from outside.
//
// With a number, it is that many processes, each on a loopback address of its own.
//
// Usage: client_homemade PROTOCOL FILE [stock | NUMBER]

#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

static int is_stock, others;

static void *serve(void *arguments) {
    char **argv = arguments;
    if (is_stock) {
        prctl(PR_SET_NAME, "Tracy Profiler");
    }
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    struct sockaddr_in address = {AF_INET, htons(8100), {htonl(INADDR_LOOPBACK + others)}};
    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0) {
        exit(1);
    }
    listen(listener, is_stock ? 4 : 16);

    int server;
    for (;; close(server)) {
        server = accept(listener, NULL, NULL);
        struct {
            char magic[8];
            int protocol;
        } hello = {0};
        recv(server, &hello, sizeof hello, MSG_WAITALL);
        if (memcmp(hello.magic, "TracyPrf", 8) == 0 && hello.protocol == atoi(argv[1])) {
            break;
        }
        send(server, "\2", 1, MSG_NOSIGNAL);
    }

    static char bytes[1 << 16];
    send(server, bytes, fread(bytes, 1, sizeof bytes, fopen(argv[2], "rb")), MSG_NOSIGNAL);
    while (read(server, bytes, sizeof bytes) > 0) {
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc > 3 && (others = atoi(argv[3]))) {
        while (--others && fork()) {
        }
        serve(argv);
        return 0;
    }
    is_stock = argc > 3;
    pthread_t thread;
    pthread_create(&thread, NULL, serve, argv);
    for (volatile int i = 0; i < 100000000; i = i + 1) {
    }
    pthread_join(thread, NULL);
}
