/* The rules of the tokenizer that GLM-5.2, GLM-5.3 and GLM-5.3-Flash share. */
#include "text/tokenizer.h"

/* The classes are spelled out so as to equal those of Oniguruma, which the vendor's tokenizer uses.
 * PCRE2's \s also takes U+180E, and the PCRE2 in stable distributions stops at Unicode 14: the ranges
 * are the letters and numbers of Unicode 15 and 16. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define LETTER                                                                                               \
    "\\p{L}\\x{1c89}-\\x{1c8a}\\x{a7cb}-\\x{a7cd}\\x{a7da}-\\x{a7dc}\\x{105c0}-\\x{105f3}"                   \
    "\\x{10d4a}-\\x{10d65}\\x{10d6f}-\\x{10d85}\\x{10ec2}-\\x{10ec4}\\x{1123f}-\\x{11240}"                   \
    "\\x{11380}-\\x{11389}\\x{1138b}\\x{1138e}\\x{11390}-\\x{113b5}\\x{113b7}\\x{113d1}\\x{113d3}"           \
    "\\x{11bc0}-\\x{11be0}\\x{11f02}\\x{11f04}-\\x{11f10}\\x{11f12}-\\x{11f33}\\x{1342f}"                    \
    "\\x{13441}-\\x{13446}\\x{13460}-\\x{143fa}\\x{16100}-\\x{1611d}\\x{16d40}-\\x{16d6c}\\x{18cff}"         \
    "\\x{1b132}\\x{1b155}\\x{1df25}-\\x{1df2a}\\x{1e030}-\\x{1e06d}\\x{1e4d0}-\\x{1e4eb}"                    \
    "\\x{1e5d0}-\\x{1e5ed}\\x{1e5f0}\\x{2b739}\\x{2ebf0}-\\x{2ee5d}\\x{31350}-\\x{323af}"
#define NUMBER                                                                                               \
    "\\p{N}\\x{10d40}-\\x{10d49}\\x{116d0}-\\x{116e3}\\x{11bf0}-\\x{11bf9}\\x{11f50}-\\x{11f59}"             \
    "\\x{16130}-\\x{16139}\\x{16d70}-\\x{16d79}\\x{1ccf0}-\\x{1ccf9}\\x{1d2c0}-\\x{1d2d3}"                   \
    "\\x{1e4f0}-\\x{1e4f9}\\x{1e5f1}-\\x{1e5fa}"

/* Some alternative matches at every character. Only single characters repeat, so matching needs no
 * stack, and a run is walked a bounded number of times. */
static const char split[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
                            "|[^\\r\\n" LETTER NUMBER "]?[" LETTER "]+"
                            "|[" NUMBER "]{1,3}"
                            "| ?[^" SPACE LETTER NUMBER "]+[\\r\\n]*"
                            "|[" SPACE "]*[\\r\\n]+"
                            "|[" SPACE "]+(?![^" SPACE "])"
                            "|[" SPACE "]+";

const tokenizer_rules GLM_TOKENIZER_RULES = {
    .names = {"glm4", "glm5"}, .split = split, .ignore_merges = true};
