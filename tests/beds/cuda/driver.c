/* A CUDA driver without devices. With it the wheel's extensions load, and declare their ops. */

enum { CUDA_ERROR_NO_DEVICE = 100 };

int cuInit(void) { return CUDA_ERROR_NO_DEVICE; }
int cuGetProcAddress_v2(void) { return CUDA_ERROR_NO_DEVICE; }
int cuPointerGetAttribute(void) { return CUDA_ERROR_NO_DEVICE; }
int cuTensorMapEncodeTiled(void) { return CUDA_ERROR_NO_DEVICE; }
