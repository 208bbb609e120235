/* Pinning a host dataset: in RAM for everyone, and with CUDA for this process. */
#include "core/error.h"
#include "data/dataset/dataset.h"
#include "keeper/client.h"

static char *registered_base(const struct tenshm_dataset *dataset)
{
    /* Pairs with the release in register_once(); `pinned_in_epoch` is then readable. */
    char *base = atomic_load_explicit(&dataset->pinned_base, memory_order_acquire);
    return base && dataset->pinned_in_epoch == tsm_fork_epoch ? base : NULL;
}

static int register_once(struct tenshm_dataset *dataset, const struct tsm_gpu *gpu, int device)
{
    if (registered_base(dataset))
        return 0;
    void *on_device;
    TSM_TRY(gpu->cuda->pin(dataset->base, dataset->segment.size, dataset->writable, &on_device));
    dataset->pinned_by = device;
    dataset->pinned_in_epoch = tsm_fork_epoch;
    /* Pairs with the acquire in registered_base(). */
    atomic_store_explicit(&dataset->pinned_base, on_device, memory_order_release);
    return 0;
}

static int register_with_cuda(struct tenshm_dataset *dataset, int device)
{
    if (registered_base(dataset))
        return 0;
    device = device > TENSHM_HOST ? device : TENSHM_CUDA(0);
    TSM_GPU_SCOPE(gpu);
    TSM_TRY(tsm_gpu_enter(&gpu, device));
    tsm_fork_lock();
    int code = register_once(dataset, &gpu, device);
    tsm_fork_unlock();
    return code;
}

void tsm_dataset_unregister(struct tenshm_dataset *dataset, const struct tsm_gpu_work *pending)
{
    TSM_GPU_SCOPE(gpu);
    if (registered_base(dataset) && tsm_gpu_reenter(&gpu, dataset->pinned_by)) {
        tsm_gpu_wait(&gpu, pending);
        gpu.cuda->unpin(dataset->base);
    }
    atomic_store(&dataset->pinned_base, NULL);
}

int tenshm_dataset_pin(struct tenshm_dataset *dataset, unsigned pins, int device)
{
    if (dataset->on_gpu)
        return tsm_fail(EINVAL, "'%s' is in device memory, which needs no pinning",
                        dataset->segment.name.text);
    if (pins & TENSHM_PIN_CUDA)
        TSM_TRY(register_with_cuda(dataset, device));
    return pins & TENSHM_PIN_RAM ? tsm_keeper_pin(&dataset->segment) : 0;
}

unsigned tenshm_dataset_pinned(const struct tenshm_dataset *dataset)
{
    return (registered_base(dataset) ? TENSHM_PIN_CUDA : 0) |
           (tsm_keeper_has_pinned(&dataset->segment) ? TENSHM_PIN_RAM : 0);
}

static const char *place_name(int device)
{
    return device == TENSHM_HOST ? "the host" : "another GPU";
}

int tsm_dataset_address_on(struct tenshm_dataset *dataset, int device, const void *data,
                           const void **out)
{
    if (tenshm_dataset_device(dataset) == device) {
        *out = data;
        return 0;
    }
    if (dataset->on_gpu)
        return tsm_fail(EINVAL,
                        "'%s' is in device memory, which %s cannot read; load it on the host",
                        dataset->segment.name.text, place_name(device));
    TSM_TRY(register_with_cuda(dataset, device));
    *out = registered_base(dataset) + ((const char *)data - dataset->base);
    return 0;
}
