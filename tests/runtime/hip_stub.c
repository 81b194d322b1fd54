/* Stands in for AMD's HIP runtime, so that Triton's own launcher runs without a GPU. Launches go to `on_launch`. */
#define __HIP_PLATFORM_AMD__
#include <stdint.h>
#include <string.h>
#include <hip/hip_runtime.h>

/* `sizes` has the grid, the block and the bytes of LDS. It returns whether the kernel ran. */
int (*on_launch)(const unsigned *sizes, hipStream_t, hipFunction_t, void **) = NULL;
char arch_name[256];
static uintptr_t functions = 0;

static hipError_t launch(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                         unsigned block_y, unsigned block_z, unsigned lds, hipStream_t stream, void **parameters,
                         void **extra) {
    unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, lds};
    return !on_launch || on_launch(sizes, stream, function, parameters) ? hipSuccess : hipErrorLaunchFailure;
}

static hipError_t describe_device(hipDeviceProp_t *properties, int device) {
    *properties = (hipDeviceProp_t){.sharedMemPerBlock = INT32_MAX, .warpSize = 64}; /* `on_launch` checks LDS */
    strcpy(properties->gcnArchName, arch_name);
    return hipSuccess;
}

static hipError_t describe_function(int *value, hipFunction_attribute attribute, hipFunction_t function) {
    *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return hipSuccess;
}

static hipError_t describe_pointer(void **value, hipPointer_attribute attribute, void *pointer) {
    *value = pointer;
    return hipSuccess;
}

static hipError_t load_module(hipModule_t *module) { return *module = (hipModule_t)1, hipSuccess; }
static hipError_t find_function(hipFunction_t *function) { return *function = (hipFunction_t)++functions, hipSuccess; }
static hipError_t succeed(void) { return hipSuccess; }
static hipError_t refuse(void) { return hipErrorNotSupported; }
static const char *explain(hipError_t error) { return error == hipErrorLaunchFailure ? "a fault" : "not in the stub"; }

static const struct {
    const char *name;
    void *function;
} SYMBOLS[] = {
    {"hipModuleLaunchKernel", launch},
    {"hipGetDeviceProperties", describe_device},
    {"hipFuncGetAttribute", describe_function},
    {"hipPointerGetAttribute", describe_pointer},
    {"hipModuleLoadDataEx", load_module},
    {"hipModuleGetFunction", find_function},
    {"hipModuleUnload", succeed},
    {"hipGetLastError", succeed},
    {"hipGetErrorString", explain},
};

/* Triton finds these two by name, and all the others through the second. */
hipError_t hipDriverGetVersion(int *version) { return *version = HIP_VERSION, hipSuccess; }

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
    *function = refuse;
    for (size_t each = 0; each < sizeof SYMBOLS / sizeof *SYMBOLS; each++)
        if (!strcmp(name, SYMBOLS[each].name)) *function = SYMBOLS[each].function;
    return hipSuccess;
}
