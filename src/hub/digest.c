#include "hub/digest.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

#include "hub/dynamic.h"

/* clang-format off */
#define CRYPTO_FUNCTIONS(X) \
    X(EVP_, MD_CTX_new) X(EVP_, MD_CTX_free) X(EVP_, sha256) X(EVP_, sha1) \
    X(EVP_, DigestInit_ex) X(EVP_, DigestUpdate) X(EVP_, DigestFinal_ex)
/* clang-format on */

typedef struct {
    CRYPTO_FUNCTIONS(DYNAMIC_MEMBER)
} crypto_api;

struct digest {
    crypto_api evp;
    EVP_MD_CTX *context;
    bool failed;
};

static sluice_status load_crypto(crypto_api *api, sluice_error *err) {
    static const char *const files[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1", NULL};
    const dynamic_function functions[] = {CRYPTO_FUNCTIONS(DYNAMIC_ENTRY){0}};
    return dynamic_load(files, "libssl3", functions, err);
}

sluice_status digest_open(digest **out, sluice_error *err) {
    crypto_api evp;
    TRY(load_crypto(&evp, err));
    digest *d = malloc(sizeof *d);
    if (d) *d = (digest){.evp = evp, .context = evp.MD_CTX_new()};
    if (!d || !d->context) {
        free(d);
        return FAIL(err, SLUICE_E_MEMORY, "no memory for a checksum");
    }
    *out = d;
    return SLUICE_OK;
}

void digest_close(digest *d) {
    if (d) d->evp.MD_CTX_free(d->context);
    free(d);
}

void digest_begin(digest *d, const hub_file *file) {
    const bool in_git = strlen(file->hash) == SHA1_DIGITS;
    d->failed = !d->evp.DigestInit_ex(d->context, in_git ? d->evp.sha1() : d->evp.sha256(), NULL);
    if (!in_git) return;
    char opening[32]; /* git hashes this first, with its terminator */
    const int length = snprintf(opening, sizeof opening, "blob %" PRIu64, file->bytes);
    digest_add(d, (span){opening, (size_t)length + 1});
}

void digest_add(digest *d, span bytes) {
    if (!d->failed) d->failed = !d->evp.DigestUpdate(d->context, bytes.data, bytes.size);
}

sluice_status digest_end(digest *d, char hash[MAX_HASH_BYTES + 1], sluice_error *err) {
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned count;
    if (d->failed || !d->evp.DigestFinal_ex(d->context, bytes, &count))
        return FAIL(err, SLUICE_E_UNSUPPORTED, "libcrypto could not compute a checksum");
    for (size_t i = 0; i < count; i++) snprintf(hash + 2 * i, 3, "%02x", bytes[i]);
    return SLUICE_OK;
}
