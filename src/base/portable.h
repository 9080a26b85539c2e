/* portable.h - marks small functions that both the host and GPU kernels compile. */
#ifndef SLUICE_BASE_PORTABLE_H
#define SLUICE_BASE_PORTABLE_H

#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

#endif
