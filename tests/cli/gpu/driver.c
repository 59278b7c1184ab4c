// A strict stand-in for a GPU's driver: libcuda.so.1 with -DCUDA, libamdhip64.so with -DHIP, and with -DHSA the
// runtime beneath HIP. The address that a program gets is a mapping that allows no access, so any touch by the CPU
// crashes. Copies go through a second mapping, and a dma-buf is a new descriptor of the memory file behind both.
//
// A misuse that a real driver might let pass ends the process. These variables set how it behaves:
//   GPU_INIT_ERROR=CODE      the driver does not start          GPU_MEMORY=BYTES   all the memory that there is
//   GPU_ATTRIBUTE_N=VALUE    CUDA's device attribute N          GPU_TRACE=1        says when it loads and releases
//   CUDA_VISIBLE_DEVICES     one GPU's number, or empty for none
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef HSA
int hsa_amd_portable_export_dmabuf(const void *start, size_t length, int *fd, uint64_t *offset)
{
	int (*export)(uint64_t, size_t, uint64_t *) = dlsym(dlopen("libamdhip64.so", RTLD_LAZY), "stand_in_export");
	return *fd = export((uint64_t)start, length, offset), 0;
}
#else

enum { GPUS = 3, MOST = 1024, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALISED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
#ifdef HIP
enum { LEAD = 1 << 20 }; // AMD's dma-buf covers a whole block, of which an allocation is a part
#else
enum { LEAD = 0 };
#endif

// Out of bus order, and spelt as sysfs does not spell them.
static const char *const BUS_IDS[GPUS] = { "00000000:8B:00.0", "00000000:1A:00.0", "00000000:1B:00.0" };

// A fill or a copy to the GPU lands in `staged`, and reaches `bytes` only when the program synchronises.
static struct allocation { char *address, *bytes, *staged; size_t size, staged_at, staged_size; int gpu, fd; } allocations[MOST];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int current = -1;
static int references[GPUS];
static size_t used;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static void trace(const char *text) { if (getenv("GPU_TRACE")) fprintf(stderr, "stand-in GPU: %s\n", text); }
static void demand(int holds, const char *rule) { if (!holds) fprintf(stderr, "stand-in GPU: broken rule: %s\n", rule), abort(); }
static int visible(void) { char *only = getenv("CUDA_VISIBLE_DEVICES"); return only ? *only != 0 : GPUS; }
static int gpu_of(int ordinal) { return ordinal < 0 || ordinal >= visible() ? -1 : setting("CUDA_VISIBLE_DEVICES", ordinal); }
static int start(void) { return setting("GPU_INIT_ERROR", visible() ? 0 : NO_DEVICE); }
__attribute__((constructor)) static void loaded(void) { trace("loaded"); }

// Takes the lock, and finds the allocation that holds the range.
static struct allocation *find(uint64_t address, size_t length)
{
	pthread_mutex_lock(&mutex);
	for (struct allocation *a = allocations; a < allocations + MOST; a++)
		if (a->size && address - (uint64_t)a->address < a->size && length <= (uint64_t)a->address + a->size - address)
			return demand(a->gpu == current, "the memory's GPU is current on the calling thread"), a;
	return demand(0, "a range lies within one allocation"), NULL;
}

static void settle(struct allocation *a)
{
	if (a->staged)
		memcpy(a->bytes + a->staged_at, a->staged, a->staged_size), free(a->staged), a->staged = NULL;
}

static int synchronise(void)
{
	demand(current >= 0, "a GPU is current on the calling thread");
	pthread_mutex_lock(&mutex);
	for (struct allocation *a = allocations; a < allocations + MOST; a++)
		if (a->gpu == current)
			settle(a);
	return pthread_mutex_unlock(&mutex);
}

static int allocate(uint64_t *address, size_t size)
{
	demand(current >= 0, "a GPU is current on the calling thread");
	pthread_mutex_lock(&mutex);
	struct allocation *a = allocations;
	while (a < allocations + MOST && a->size)
		a++;
	if (!size || a == allocations + MOST || size > setting("GPU_MEMORY", 1l << 32) - used)
		return pthread_mutex_unlock(&mutex), size ? OUT_OF_MEMORY : INVALID_VALUE;
	int fd = memfd_create("gpu", MFD_CLOEXEC);
	demand(!ftruncate(fd, LEAD + size), "the host has memory for the stand-in");
	*a = (struct allocation){ mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, LEAD), mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, LEAD),
				  .size = size, .gpu = current, .fd = fd };
	memset(a->bytes, 0xa5, size < 1 << 16 ? size : 1 << 16); // new memory holds what was there before
	used += size, *address = (uint64_t)a->address;
	return pthread_mutex_unlock(&mutex);
}

static int release(uint64_t address)
{
	struct allocation *a = find(address, 1);
	demand(a->address == (char *)address, "only the start of an allocation is freed");
	munmap(a->address, a->size), munmap(a->bytes, a->size), close(a->fd), free(a->staged);
	used -= a->size, *a = (struct allocation){ 0 };
	return pthread_mutex_unlock(&mutex);
}

// Stages a copy of `from`, or without it a fill with `byte`.
static int store(uint64_t address, const void *from, int byte, size_t length)
{
	struct allocation *a = find(address, length);
	settle(a);
	a->staged = malloc(length), a->staged_at = (char *)address - a->address, a->staged_size = length;
	from ? memcpy(a->staged, from, length) : memset(a->staged, byte, length);
	return pthread_mutex_unlock(&mutex);
}

static int fetch(void *to, uint64_t address, size_t length)
{
	struct allocation *a = find(address, length);
	settle(a);
	memcpy(to, a->bytes + ((char *)address - a->address), length);
	return pthread_mutex_unlock(&mutex);
}

int stand_in_export(uint64_t address, size_t length, uint64_t *offset)
{
	struct allocation *a = find(address, length);
	demand(!((address | length) % getpagesize()), "an export is whole pages");
	int fd = fcntl(a->fd, F_DUPFD_CLOEXEC, 0);
	*offset = LEAD + ((char *)address - a->address);
	return pthread_mutex_unlock(&mutex), fd;
}

static int describe(char *out, int room, int gpu, int wants_name)
{
	return gpu < 0 || gpu >= GPUS ? INVALID_DEVICE : (snprintf(out, room, "%s", wants_name ? "Stand-in GPU" : BUS_IDS[gpu]), 0);
}

#ifdef CUDA
// A device's handle is not its ordinal, and a context's is an address. None of the names without _v2 is exported.
enum { FIRST_HANDLE = 40 };
static int started;
static __thread int flushed;

static int attribute(int number)
{
	char name[32];
	snprintf(name, sizeof name, "GPU_ATTRIBUTE_%d", number);
	return setting(name, number == 116 || number == 117 || number == 124);
}

static int *references_of(int device)
{
	demand(started && device >= FIRST_HANDLE && device < FIRST_HANDLE + GPUS, "a device comes from cuDeviceGet");
	return &references[device - FIRST_HANDLE];
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : start() ?: !(started = 1); }
int cuGetErrorName(int code, const char **name) { return *name = code == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL, !*name; }
int cuDeviceGetCount(int *count) { return started ? *count = visible(), 0 : NOT_INITIALISED; }
int cuDeviceGet(int *device, int ordinal) { return !started ? NOT_INITIALISED : gpu_of(ordinal) < 0 ? INVALID_DEVICE : (*device = FIRST_HANDLE + gpu_of(ordinal), 0); }
int cuDeviceGetName(char *out, int room, int device) { return describe(out, room, device - FIRST_HANDLE, 1); }
int cuDeviceGetPCIBusId(char *out, int room, int device) { return describe(out, room, device - FIRST_HANDLE, 0); }
int cuDeviceGetAttribute(int *value, int number, int device) { return references_of(device), (*value = attribute(number)) < 0; }
int cuDevicePrimaryCtxRetain(int **context, int device) { return __sync_fetch_and_add(*context = references_of(device), 1), 0; }

int cuDevicePrimaryCtxRelease_v2(int device)
{
	pthread_mutex_lock(&mutex);
	int left = __sync_sub_and_fetch(references_of(device), 1);
	demand(left >= 0, "a context is released as often as it was retained");
	for (struct allocation *a = allocations; !left && a < allocations + MOST; a++)
		demand(!a->size || a->gpu != device - FIRST_HANDLE, "memory is freed before its context is released");
	if (!left)
		trace("released");
	return pthread_mutex_unlock(&mutex);
}

int cuCtxSetCurrent(int *context) { return demand(!context || *context > 0, "a context is retained"), current = context ? context - references : -1, 0; }
int cuCtxSynchronize(void) { return synchronise(); }
int cuMemAlloc_v2(uint64_t *address, size_t size) { return allocate(address, size); }
int cuMemFree_v2(uint64_t address) { return release(address); }
int cuMemsetD8_v2(uint64_t address, unsigned char byte, size_t length) { return store(address, NULL, byte, length); }
int cuMemcpyHtoD_v2(uint64_t address, const void *from, size_t length) { return store(address, from, 0, length); }
int cuPointerSetAttribute(const unsigned *value, int number, uint64_t address) { return find(address, 1), pthread_mutex_unlock(&mutex), number != 6 || *value != 1; }
int cuFlushGPUDirectRDMAWrites(int target, int scope) { return demand(current >= 0 && attribute(117) & 1, "the GPU can flush"), flushed = 1, target || scope != 100; }

int cuMemcpyDtoH_v2(void *to, uint64_t address, size_t length)
{
	demand(flushed || attribute(118) >= 100 || !(attribute(117) & 1), "an adapter's writes are flushed before a copy");
	return flushed = 0, fetch(to, address, length);
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t length, int type, unsigned long long flags)
{
	uint64_t offset;
	if (type != 1 || flags > 1 || attribute(124) != 1)
		return INVALID_VALUE;
	trace(flags ? "exported through PCIe" : "exported");
	*fd = stand_in_export(address, length, &offset);
	return demand(!offset, "the stand-in exports only from the start of an allocation"), 0;
}
#else
const char *hipGetErrorString(int code) { return code == NO_DEVICE ? "no ROCm-capable device is detected" : "unknown error"; }
int hipGetDeviceCount(int *count) { return *count = start() ? 0 : visible(), start(); }
int hipSetDevice(int ordinal) { return gpu_of(ordinal) < 0 ? INVALID_DEVICE : (current = gpu_of(ordinal), 0); }
int hipDeviceGetName(char *out, int room, int ordinal) { return describe(out, room, gpu_of(ordinal), 1); }
int hipDeviceGetPCIBusId(char *out, int room, int ordinal) { return describe(out, room, gpu_of(ordinal), 0); }
int hipDeviceSynchronize(void) { return synchronise(); }
int hipMalloc(uint64_t *address, size_t size) { return allocate(address, size); }
int hipFree(void *address) { return release((uint64_t)address); }
int hipMemset(void *address, int byte, size_t length) { return store((uint64_t)address, NULL, byte, length); }

int hipMemcpy(void *to, const void *from, size_t length, int kind)
{
	return kind == 1 ? store((uint64_t)to, from, 0, length) : kind == 2 ? fetch(to, (uint64_t)from, length) : INVALID_VALUE;
}
#endif
#endif
