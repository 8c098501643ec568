// A stand-in for CUDA's driver, with the signatures of cuda.h. Its "GPU memory" is the host's.
#include <stdlib.h>
#include <string.h>

typedef unsigned long long CUdeviceptr;
typedef struct { char reserved[64]; } CUipcMemHandle;
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201 };

#define CONTEXT ((void *)0x7f0012345678)  // more than an int holds
#define MAPPING 0x7f00abcdef00

int num_allocations, num_mappings;
static _Thread_local int depth;  // of this thread's stack of contexts

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = CONTEXT; return SUCCESS; }
int cuCtxPopCurrent_v2(void **context) { return depth-- ? SUCCESS : INVALID_CONTEXT; }

int cuCtxPushCurrent_v2(void *context) {
    depth++;
    return context == CONTEXT ? SUCCESS : INVALID_CONTEXT;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : "invalid";
    return SUCCESS;
}

int cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    if (!depth) return INVALID_CONTEXT;
    if (size >> 32) return OUT_OF_MEMORY;
    *pointer = (CUdeviceptr)malloc(size);
    num_allocations++;
    return SUCCESS;
}

int cuMemFree_v2(CUdeviceptr pointer) {
    if (!depth) return INVALID_CONTEXT;
    free((void *)pointer);
    num_allocations--;
    return SUCCESS;
}

// A valid handle is zeros, but for its last byte.
int cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer) {
    if (!depth) return INVALID_CONTEXT;
    memset(handle, 0, sizeof *handle);
    handle->reserved[63] = 1;
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags) {
    if (!depth) return INVALID_CONTEXT;
    if (handle.reserved[63] != 1 || flags != 1) return INVALID_VALUE;
    *pointer = MAPPING;
    num_mappings++;
    return SUCCESS;
}

int cuIpcCloseMemHandle(CUdeviceptr pointer) {
    if (!depth) return INVALID_CONTEXT;
    if (pointer != MAPPING) return INVALID_VALUE;
    num_mappings--;
    return SUCCESS;
}
