/* The string formats, as patterns. Each allows only valid strings, and leaves out rare ones on which
 * validators differ or that no small automaton can check: leap seconds, the year 0, quoted mailboxes, and
 * Punycode. */
#include "base/arith.h"
#include "text/grammar/dfa.h"

/* RFC 3339 */
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_MINUTE ")"
#define COUNT "\\d{1,9}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define YEARS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"

/* RFC 1123 and RFC 5321. Two hyphens as a label's third and fourth characters are reserved for Punycode. */
#define ALNUM "[A-Za-z0-9]"
#define INNER "[A-Za-z0-9-]"
#define LABEL ALNUM "(" INNER "{0,2}" ALNUM "|" INNER "(" ALNUM INNER "|-" ALNUM ")" INNER "{0,58}" ALNUM ")?"
#define ATOM "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"

/* RFC 3986 */
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define H16 HEX "{1,4}"
#define LS32 "(" H16 ":" H16 "|" IPV4 ")"
#define UP_TO(n) "((" H16 ":){0," #n "}" H16 ")?::"
#define GROUPS(n) "(" H16 ":){" #n "}"
#define EARLY_GAP GROUPS(6) "|::" GROUPS(5) "|" UP_TO(0) GROUPS(4) "|" UP_TO(1) GROUPS(3)
#define LATE_GAP UP_TO(2) GROUPS(2) "|" UP_TO(3) GROUPS(1) "|" UP_TO(4)
#define IPV6 "((" EARLY_GAP "|" LATE_GAP ")" LS32 "|" UP_TO(5) H16 "|" UP_TO(6) ")"
#define URI_CHAR(more) "([A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define SEGMENTS "(/" URI_CHAR(":@") "*)*"
#define AUTHORITY "//(" URI_CHAR(":") "*@)?(\\[" IPV6 "\\]|" URI_CHAR("") "*)(:\\d{0,5})?" SEGMENTS
#define QUERY "(\\?" URI_CHAR(":@/?") "*)?(#" URI_CHAR(":@/?") "*)?"
#define SCHEME "[A-Za-z][A-Za-z0-9+.-]*:"
#define PATH "/?(" URI_CHAR(":@") "+" SEGMENTS ")?"
#define RELATIVE_PATH "(/" URI_CHAR(":@") "+|" URI_CHAR("@") "+)" SEGMENTS "|/?"

static const struct {
    const char *name, *wider; /* `wider` is a format that holds this one, and is enforced as it */
    uint32_t max_length;
    const char *pattern;
} known[] = {
    {"date", NULL, ENDLESS, "^" DATE "$"},
    {"time", NULL, ENDLESS, "^" TIME "$"},
    {"date-time", NULL, ENDLESS, "^" DATE "T" TIME "$"},
    {"duration", NULL, ENDLESS, "^P(" YEARS "(" HOURS ")?|" HOURS "|" COUNT "W)$"},
    {"hostname", "idn-hostname", 253, "^" LABEL "(\\." LABEL ")*$"},
    {"email", "idn-email", 254, "^" ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+$"},
    {"ipv4", NULL, ENDLESS, "^" IPV4 "$"},
    {"ipv6", NULL, ENDLESS, "^" IPV6 "$"},
    {"uuid", NULL, ENDLESS, "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
    {"uri", "iri", ENDLESS, "^" SCHEME "(" AUTHORITY "|" PATH ")" QUERY "$"},
    {"uri-reference", "iri-reference", ENDLESS,
     "^((" SCHEME ")?" AUTHORITY "|" SCHEME PATH "|" RELATIVE_PATH ")" QUERY "$"},
    {"json-pointer", NULL, ENDLESS, "^(/([^~/]|~[01])*)*$"},
};
_Static_assert(COUNT_OF(known) == FORMAT_COUNT, "a format_set has room for each format");

void formats_build(builder *b, format_set *formats) {
    for (size_t i = 0; i < FORMAT_COUNT; i++)
        formats->strings[i] = dfa_from_pattern(b, span_of(known[i].pattern));
}

const dfa *format_named(builder *b, const format_set *formats, span name, uint32_t *max_length) {
    static const char *const refused[] = {"regex", "uri-template", "relative-json-pointer"};
    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        const bool is_wider = known[i].wider && span_equal(name, span_of(known[i].wider));
        if (!is_wider && !span_equal(name, span_of(known[i].name))) continue;
        *max_length = MIN_OF(*max_length, known[i].max_length);
        return formats->strings[i];
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (span_equal(name, span_of(refused[i])))
            builder_refuse(b, "%s cannot be enforced; remove it, or give a pattern", refused[i]);
    return NULL;
}
