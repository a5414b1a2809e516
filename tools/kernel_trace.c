// Writes each kernel that a process ran to the file named by KERNEL_TRACE, as a line of its name, its blocks, and its
// start and end in nanoseconds. NVIDIA's driver loads this library; see kernel_trace.py.
#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>

enum { BUFFER_BYTES = 32 << 20 };

static FILE *file;

static void lend(uint8_t **buffer, size_t *bytes, size_t *most_records) {
  *buffer = calloc(1, BUFFER_BYTES), *bytes = BUFFER_BYTES, *most_records = 0;
}

static void take(CUcontext context, uint32_t stream, uint8_t *buffer, size_t bytes, size_t used) {
  for (CUpti_Activity *record = NULL; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    // Later versions of the record start with the same fields.
    const CUpti_ActivityKernel9 *kernel = (const CUpti_ActivityKernel9 *)record;
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
      fprintf(file, "%s %d %lu %lu\n", kernel->name, kernel->gridX * kernel->gridY, kernel->start, kernel->end);
  }
  free(buffer);
}

static void finish(void) {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  fflush(file);
}

int InitializeInjection(void) {
  file = fopen(getenv("KERNEL_TRACE"), "w");
  return file && cuptiActivityRegisterCallbacks(lend, take) == CUPTI_SUCCESS &&
         cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS && atexit(finish) == 0;
}
