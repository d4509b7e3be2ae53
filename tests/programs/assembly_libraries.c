// Spends SECONDS of CPU time in the assembly of OpenSSL or of OpenBLAS.
// Usage: assembly_libraries seal|multiply SECONDS
#include <cblas.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define KEEP __attribute__((noinline, noclone))
enum { SIDE = 300 };

static volatile int rounds;

KEEP void seal(void) {
    static unsigned char text[1 << 20], key[32], nonce[12];
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    int length;
    EVP_EncryptInit_ex(cipher, EVP_aes_256_gcm(), NULL, key, nonce);
    EVP_EncryptUpdate(cipher, text, &length, text, sizeof text);
    EVP_CIPHER_CTX_free(cipher);
    rounds++;
}

KEEP void multiply(void) {
    static double factor[SIDE * SIDE], product[SIDE * SIDE];
    cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, SIDE, SIDE, SIDE, 1, factor, SIDE, factor,
                SIDE, 0, product, SIDE);
    rounds++;
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    while (clock() < atof(arguments[2]) * CLOCKS_PER_SEC) {
        if (!strcmp(arguments[1], "seal")) seal();
        else multiply();
    }
}
