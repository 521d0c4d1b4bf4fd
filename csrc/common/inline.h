#pragma once

#ifdef __CUDACC__
#define FASTDETR_INLINE __host__ __device__ __forceinline__
#else
#define FASTDETR_INLINE inline __attribute__((always_inline))
#endif
