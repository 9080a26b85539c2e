#include "server/access.h"

#include <arpa/inet.h>
#include <strings.h>

/* What follows `prefix`, in either case, or NULL. */
static const char *after(const char *text, const char *prefix) {
    return text && strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* The time depends on the guess's length alone. */
static bool is_key(const char *key, const char *guess) {
    if (!guess) return false;
    guess += strspn(guess, " ");
    const size_t key_size = strlen(key), guess_size = strlen(guess);
    volatile size_t difference = key_size ^ guess_size;
    for (size_t i = 0; i < guess_size; i++) difference |= (uint8_t)(guess[i] ^ key[i % (key_size + 1)]);
    return difference == 0;
}

static bool is_our_host(const access_rules *rules, const char *host) {
    const bool bracketed = *host == '[';
    host += bracketed;
    char name[256];
    const size_t size = strcspn(host, bracketed ? "]" : ":");
    if (size >= sizeof name) return false;
    memcpy(name, host, size);
    name[size] = '\0';
    struct in6_addr address;
    return inet_pton(bracketed ? AF_INET6 : AF_INET, name, &address) == 1 ||
           strcasecmp(name, "localhost") == 0 || strcasecmp(name, rules->host_name) == 0;
}

bool access_check(const access_rules *rules, const access_headers *headers, bool needs_key, refusal *why) {
    if (rules->api_key) {
        const bool bearer = is_key(rules->api_key, after(headers->authorization, "Bearer "));
        if (is_key(rules->api_key, headers->x_api_key) || bearer || !needs_key) return true;
        why->code = "invalid_api_key";
        refuse(why, STATUS_UNAUTHORIZED,
               "the API key is missing or wrong: send it as \"Authorization: Bearer KEY\" or \"x-api-key: "
               "KEY\"");
        return false;
    }
    const char *origin = after(headers->origin, "http://");
    if (headers->host && !is_our_host(rules, headers->host)) {
        why->cause = "with no --api-key, the Host header must be an address or localhost";
        refuse(why, STATUS_FORBIDDEN,
               "a server with no key answers to its address or to localhost, not to \"%.256s\": use one of "
               "those, or start it with --api-key",
               headers->host);
    } else if (headers->origin && !(origin && headers->host && strcasecmp(origin, headers->host) == 0)) {
        why->cause = "with no --api-key, pages from another origin are not answered";
        refuse(why, STATUS_FORBIDDEN,
               "a server with no key does not answer pages from \"%.256s\": start it with --api-key",
               headers->origin);
    }
    return !why->status;
}
