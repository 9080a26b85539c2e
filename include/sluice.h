/* sluice.h - the public interface of the Sluice inference engine. */
#ifndef SLUICE_H
#define SLUICE_H

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sluice_status {
    SLUICE_OK = 0,
    SLUICE_E_ARGUMENT,    /* the caller passed a value that cannot be used */
    SLUICE_E_IO,          /* a file could not be opened, read or written */
    SLUICE_E_FORMAT,      /* a file is truncated, malformed or inconsistent */
    SLUICE_E_UNSUPPORTED, /* a well-formed model that Sluice does not run */
    SLUICE_E_MEMORY,      /* it does not fit, or an allocation failed */
    SLUICE_E_DEVICE,      /* no usable GPU, or the GPU failed */
    SLUICE_E_CONTEXT,     /* more tokens than the context holds */
    SLUICE_E_NUMERIC,     /* the model computed a NaN or an infinity */
    SLUICE_E_CANCELLED    /* a callback asked to stop */
} sluice_status;

/* Filled by a call that fails: what went wrong, with the numbers and the remedy. May be NULL. */
typedef struct sluice_error {
    sluice_status status;
    char message[508];
} sluice_error;

#ifdef __cplusplus
}
#endif

#endif
