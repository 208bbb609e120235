#include "nvml.h"

#include <dlfcn.h>

#include "cli.h"

enum { MAX_USES = 4096 };

/* Each call gives 0 or an error code. */
static struct {
    int (*init)(void);
    const char *(*error_text)(int code);
    int (*count_devices)(unsigned *count);
    int (*device)(unsigned index, void **device);
    int (*uses)(void *device, unsigned *count, struct nvml_use *uses);
    int (*driver_version)(char *text, unsigned size);
    int (*cuda_version)(int *version);
} nvml;

static int check(int code)
{
    return code == 0 ? 0 : cli_fail(ENODEV, "NVML says: %s", nvml.error_text(code));
}

static int load(void)
{
    /* Version 2 of the process list, as version 3 has had two layouts. */
    const struct {
        void **slot;
        const char *name;
    } calls[] = {
        {(void **)&nvml.init, "nvmlInit_v2"},
        {(void **)&nvml.error_text, "nvmlErrorString"},
        {(void **)&nvml.count_devices, "nvmlDeviceGetCount_v2"},
        {(void **)&nvml.device, "nvmlDeviceGetHandleByIndex_v2"},
        {(void **)&nvml.uses, "nvmlDeviceGetComputeRunningProcesses_v2"},
        {(void **)&nvml.driver_version, "nvmlSystemGetDriverVersion"},
        {(void **)&nvml.cuda_version, "nvmlSystemGetCudaDriverVersion_v2"},
    };
    static bool loaded;
    if (loaded)
        return 0;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    if (!library)
        return cli_fail(ENODEV, "NVML (libnvidia-ml.so.1) is not installed");
    for (size_t i = 0; i < TSM_COUNT(calls); i++) {
        *calls[i].slot = dlsym(library, calls[i].name);
        if (!*calls[i].slot)
            return cli_fail(ENODEV, "this driver's NVML lacks %s", calls[i].name);
    }
    CLI_TRY(check(nvml.init()));
    loaded = true;
    return 0;
}

int nvml_each_use(void (*visit)(void *context, const struct nvml_use *use), void *context)
{
    static struct nvml_use uses[MAX_USES];
    unsigned devices;
    CLI_TRY(load());
    CLI_TRY(check(nvml.count_devices(&devices)));
    int result = 0;
    bool some_answered = false;
    for (unsigned index = 0; index < devices; index++) {
        void *device;
        unsigned count = MAX_USES;
        result = check(nvml.device(index, &device));
        if (result == 0)
            result = check(nvml.uses(device, &count, uses));
        if (result < 0) /* A scheduler may bar us from other jobs' GPUs. */
            continue;
        some_answered = true;
        for (unsigned i = 0; i < count; i++)
            visit(context, &uses[i]);
    }
    return some_answered ? 0 : result;
}

int nvml_driver(struct nvml_driver *out)
{
    CLI_TRY(load());
    CLI_TRY(check(nvml.driver_version(out->version, sizeof(out->version))));
    return check(nvml.cuda_version(&out->cuda_version));
}
