// As much of CUDA's driver as Triton's launcher links to. Every call succeeds, and a launch goes to `on_launch`.

int (*on_launch)(void **parameters);

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
    return on_launch(parameters);
}

int cuPointerGetAttribute(unsigned long long *found, int attribute, unsigned long long pointer) {
    *found = pointer;
    return 0;
}

// Limits are generous here, because the tests compare with each chip's own.
#define GIVES(name, type, value) int name(type *found) { *found = value; return 0; }
GIVES(cuDeviceGetAttribute, int, 1 << 20)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetCurrent, long, 1)
GIVES(cuModuleLoadData, long, 1)
GIVES(cuModuleGetFunction, long, 1)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
