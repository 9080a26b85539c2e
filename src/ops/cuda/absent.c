/* Stands in for the CUDA backend in a build that has none. */
#include "ops/backend.h"

sluice_status backend_open_cuda(backend **out, sluice_error *err) {
    *out = NULL;
    return FAIL(err, SLUICE_E_DEVICE,
                "this program was built without CUDA; put nvcc on the PATH and build it again");
}
