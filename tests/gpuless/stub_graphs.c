// CUDA graphs for the stub runtime. A capture has a state, which the caching allocator reads to
// give it a memory pool, and a launch is only counted. Load this before the stub runtime.
#include <stddef.h>

static void* capturing;
static unsigned long long captures;
int launched_graphs;

int cudaStreamBeginCapture(void* stream) { return capturing = stream, ++captures, 0; }
int cudaStreamEndCapture(void* stream, void** graph) { return capturing = 0, *graph = &captures, 0; }

int cudaStreamIsCapturing(void* stream, int* status) {
  return *status = capturing && stream == capturing, 0;
}

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph) {
  if (id) *id = captures;
  if (graph) *graph = &captures;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(void** executable) { return *executable = &captures, 0; }
int cudaGraphLaunch() { return ++launched_graphs, 0; }
int cudaGraphDestroy() { return 0; }
int cudaGraphExecDestroy() { return 0; }
