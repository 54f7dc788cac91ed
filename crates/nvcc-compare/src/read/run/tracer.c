// Records a program's kernel launches through CUPTI, with no change to the program.
//
// The CUDA driver loads this library when CUDA_INJECTION64_PATH names it. Each process writes
// tab-separated lines to a file of its own in the folder NVCC_COMPARE_TRACE; `trace.rs` reads them.
// It needs no CUDA header to build, so the few declarations that it uses are repeated here.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ACTIVITY_KIND_CONCURRENT_KERNEL = 10,
    ACTIVITY_FLAG_FLUSH_FORCED = 1,
    CALLBACK_DOMAIN_DRIVER_API = 1,
    CALLBACK_DOMAIN_RUNTIME_API = 2,
    CALLBACK_SITE_EXIT = 1,
    BUFFER_BYTES = 4 << 20,
};

// The start of CUpti_ActivityKernel4 and of every later version of that record.
struct KernelRecord {
    uint32_t kind;
    uint8_t cache_config, shared_config;
    uint16_t registers;
    uint32_t global_cache_requested, global_cache_executed;
    uint64_t start, end, completed;
    uint32_t device, context, stream;
    int32_t grid[3], block[3], static_shared, dynamic_shared;
    uint32_t local_per_thread, local_total, correlation;
    int64_t grid_id;
    const char *name;
};

// The start of CUpti_CallbackData.
struct ApiCall {
    uint32_t site;
    const char *function;
    const void *parameters;
    const int *status;
};

static FILE *trace;
static int (*next_record)(uint8_t *, size_t, struct KernelRecord **);
static int (*dropped_records)(void *, uint32_t, size_t *);
static int (*flush_all)(uint32_t);

static void provide_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
}

static void drain_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size,
                         size_t used) {
    (void)size;
    struct KernelRecord *record = NULL;
    while (next_record(buffer, used, &record) == 0) {
        if (record->kind != ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
        // A kernel that never finished has no end.
        uint64_t nanoseconds = record->end > record->start ? record->end - record->start : 0;
        fprintf(trace, "launch\t%u\t%d,%d,%d\t%d,%d,%d\t%d\t%llu\t%s\n", record->device,
                record->grid[0], record->grid[1], record->grid[2], record->block[0],
                record->block[1], record->block[2], record->dynamic_shared,
                (unsigned long long)nanoseconds, record->name ? record->name : "unnamed");
    }
    size_t dropped = 0;
    if (dropped_records(context, stream, &dropped) == 0 && dropped > 0) {
        fprintf(trace, "error\tCUPTI dropped %zu records\n", dropped);
    }
    free(buffer);
}

// Many programs check no status, so a refused launch or a fault would look like a fast run.
static void check_status(void *user, uint32_t domain, uint32_t id, const struct ApiCall *call) {
    (void)user, (void)domain, (void)id;
    if (call->site != CALLBACK_SITE_EXIT) return;
    static const char *const watched[] = {"Launch", "Synchronize", "Memcpy"};
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++) {
        if (strstr(call->function, watched[i]) && call->status && *call->status != 0) {
            fprintf(trace, "failed\t%s\t%d\n", call->function, *call->status);
            fflush(trace);
            return;
        }
    }
}

static pid_t traced_process;

static void finish(void) {
    // A forked child inherits this handler, but none of CUPTI's threads.
    if (getpid() != traced_process) return;
    flush_all(ACTIVITY_FLAG_FLUSH_FORCED);
    fputs("end\n", trace);
    fflush(trace);
}

static int fail(const char *step, int status) {
    fprintf(trace, "error\t%s returned CUPTI error %d\n", step, status);
    fflush(trace);
    return 1;
}

// The driver's entry point. It always returns success: failures go into the trace.
int InitializeInjection(void) {
    const char *folder = getenv("NVCC_COMPARE_TRACE"), *library = getenv("NVCC_COMPARE_CUPTI");
    if (trace || !folder || !library) return 1;
    char path[4096];
    traced_process = getpid();
    snprintf(path, sizeof path, "%s/%d", folder, (int)traced_process);
    if (!(trace = fopen(path, "ae"))) return 1;

    void *cupti = dlopen(library, RTLD_NOW);
    int (*register_buffers)(void *, void *), (*enable_activity)(uint32_t);
    int (*subscribe)(void **, void *, void *), (*enable_domain)(uint32_t, void *, uint32_t);
    if (!cupti || !(next_record = dlsym(cupti, "cuptiActivityGetNextRecord")) ||
        !(dropped_records = dlsym(cupti, "cuptiActivityGetNumDroppedRecords")) ||
        !(flush_all = dlsym(cupti, "cuptiActivityFlushAll")) ||
        !(register_buffers = dlsym(cupti, "cuptiActivityRegisterCallbacks")) ||
        !(enable_activity = dlsym(cupti, "cuptiActivityEnable")) ||
        !(subscribe = dlsym(cupti, "cuptiSubscribe")) ||
        !(enable_domain = dlsym(cupti, "cuptiEnableDomain"))) {
        fprintf(trace, "error\t%s\n", dlerror());
        fflush(trace);
        return 1;
    }
    void *subscriber;
    int status;
    if ((status = subscribe(&subscriber, check_status, NULL)) ||
        (status = enable_domain(1, subscriber, CALLBACK_DOMAIN_DRIVER_API)) ||
        (status = enable_domain(1, subscriber, CALLBACK_DOMAIN_RUNTIME_API))) {
        return fail("subscribing to API calls", status);
    }
    if ((status = register_buffers(provide_buffer, drain_buffer)) ||
        (status = enable_activity(ACTIVITY_KIND_CONCURRENT_KERNEL))) {
        return fail("enabling kernel records", status);
    }
    atexit(finish);
    return 1;
}
