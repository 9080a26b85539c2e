/* wrap.h - defines what a function becomes in a program that is linked with --wrap=NAME.
 * The body that follows may call the original as real_NAME(). */
#ifndef SLUICE_TESTS_WRAP_H
#define SLUICE_TESTS_WRAP_H

#define WRAP(result, name, ...)                                                                              \
    result real_##name __VA_ARGS__ __asm__("__real_" #name);                                                 \
    result wrapped_##name __VA_ARGS__ __asm__("__wrap_" #name);                                              \
    result wrapped_##name __VA_ARGS__

#endif
