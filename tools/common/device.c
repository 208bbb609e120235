#include "device.h"

#include "errors.h"
#include "output.h"

static int resolve_device(int *device, bool must_share)
{
    struct tenshm_device_info info;
    CLI_TRY(tenshm_device_inspect(*device, &info));
    if (*device != TENSHM_AUTO)
        return 0;

    *device = must_share && !info.shares_memory ? TENSHM_HOST : info.device;
    if (*device != TENSHM_HOST)
        cli_say("using %s (%s)", cli_device_name(*device).text, info.name);
    else if (info.device != TENSHM_HOST)
        cli_say("using cpu (%s cannot share its memory between processes)", info.name);
    else
        cli_say("using cpu (%s)", tenshm_error());
    return 0;
}

int cli_choose_device(int *device)
{
    return resolve_device(device, false);
}

int cli_choose_memory(int *device)
{
    return resolve_device(device, true);
}
