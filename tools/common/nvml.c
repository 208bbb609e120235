#include "nvml.h"

#include <dlfcn.h>

#include "core/util.h"
#include "errors.h"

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

static int to_errno(int code)
{
    return code == 0 ? 0 : cli_fail(ENODEV, "NVML says: %s", nvml.error_text(code));
}

static int load_nvml(void)
{
    /* This asks for version 2 of the process list, because version 3 has had two layouts. */
    const struct {
        void **function;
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
        *calls[i].function = dlsym(library, calls[i].name);
        if (!*calls[i].function)
            return cli_fail(ENODEV, "this driver's NVML lacks %s", calls[i].name);
    }
    CLI_TRY(to_errno(nvml.init()));
    loaded = true;
    return 0;
}

int nvml_each_use(void (*visit)(void *context, const struct nvml_use *use), void *context)
{
    static struct nvml_use uses[MAX_USES];
    unsigned devices;
    CLI_TRY(load_nvml());
    CLI_TRY(to_errno(nvml.count_devices(&devices)));
    int result = 0;
    bool some_answered = false;
    for (unsigned index = 0; index < devices; index++) {
        void *device;
        unsigned count = MAX_USES;
        result = to_errno(nvml.device(index, &device));
        if (result == 0)
            result = to_errno(nvml.uses(device, &count, uses));
        if (result < 0) /* A cluster's scheduler may deny access to the GPUs of other jobs. */
            continue;
        some_answered = true;
        for (unsigned i = 0; i < count; i++)
            visit(context, &uses[i]);
    }
    return some_answered ? 0 : result;
}

int nvml_driver(struct nvml_driver *out)
{
    CLI_TRY(load_nvml());
    CLI_TRY(to_errno(nvml.driver_version(out->version, sizeof(out->version))));
    return to_errno(nvml.cuda_version(&out->cuda_version));
}
