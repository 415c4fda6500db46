/* A stand-in libnvidia-ml.so.1, so that the tests go through the real loading path.
 *
 * $NVML_STANDIN holds its settings as words of KEY=VALUE:
 *   gpus=N       how many GPUs (2)            driver=X     the driver's version (575.57.08)
 *   idle=I       this GPU does no work        denied=I     this GPU belongs to another job
 *   mig=I        this GPU has two instances   other=I      this GPU is another model
 *   nvlink5=1    only NVLink 5's counters     init=CODE    nvmlInit fails with this code
 *   healthy=1    alike, and with no defect    slow=I       this GPU is hot and has a low clock
 *   node=N       the UUIDs are the Nth node's
 *   users=DIR    the file DIR/I lists the processes that compute on GPU I
 *   fault=WHAT   hang, crash, hang_init, crash_init, lost, reset, xid, gpm or garbage
 *   on=I         the GPU with the fault (0)   after=PATH   the fault begins once this file exists
 *
 * GPU i draws 300 + 100 i watts and is 90 - i percent busy. Built with
 * -DOLD_DRIVER, it lacks the functions that drivers before 510 lack.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef unsigned int uint;
typedef unsigned long long u64;

enum { OK, INVALID = 2, UNSUPPORTED, DENIED, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, LOST = 15 };
enum { LINKS = 4, MOST_GPUS = 16 };
static const u64 GIB = 1ULL << 30;

/* A handle is one more than the GPU's index, plus 100 times one more than a MIG slot. */
typedef size_t Device;
#define GPU(device) ((int)((device) % 100) - 1)
#define SLOT(device) ((int)((device) / 100) - 1)

static const char *setting(const char *key, const char *fallback) {
    static char value[512];
    char pattern[64], words[1024];
    snprintf(pattern, sizeof pattern, " %s=", key);
    snprintf(words, sizeof words, " %s", getenv("NVML_STANDIN") ?: "");
    const char *found = strstr(words, pattern);
    return found && sscanf(found + strlen(pattern), "%511s", value) == 1 ? value : fallback;
}

static int is(const char *key, Device device) { return atoi(setting(key, "-1")) == GPU(device); }

static int has_fault(const char *what, Device device) {
    if (strcmp(setting("fault", ""), what) || atoi(setting("on", "0")) != GPU(device)) return 0;
    return access(setting("after", "/"), F_OK) == 0;
}

static void misbehave(const char *hang, const char *crash, Device device) {
    while (has_fault(hang, device)) pause();
    if (has_fault(crash, device)) *(volatile int *)0 = 0;
}

/* The same in every process, so that counters go on when a probe is replaced. */
static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int is_healthy(void) { return atoi(setting("healthy", "0")); }

static uint watts(Device device) { return is("idle", device) ? 60 : is_healthy() ? 620 + 3 * GPU(device) : 300 + 100 * GPU(device); }

#define ALIVE(device) if (has_fault("lost", device)) return LOST
#define GETTER(name, type, value) \
    int name(Device device, type *out) { ALIVE(device); *out = (value); return OK; }
#define TEXT(name, ...) \
    int name(Device device, char *out, uint size) { ALIVE(device); snprintf(out, size, __VA_ARGS__); return OK; }

int nvmlInit_v2(void) {
    puts("a driver's chatter");
    fflush(stdout);
    misbehave("hang_init", "crash_init", 1);
    return atoi(setting("init", "0"));
}
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, uint size) { snprintf(out, size, "%s", setting("driver", "575.57.08")); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = 12040; return OK; }
int nvmlDeviceGetCount_v2(uint *out) { *out = atoi(setting("gpus", "2")); return OK; }

int nvmlDeviceGetHandleByIndex_v2(uint index, Device *out) {
    *out = index + 1;
    ALIVE(*out);
    return is("denied", *out) ? DENIED : OK;
}

TEXT(nvmlDeviceGetUUID, "%s-%08d-%04d-0000-0000-%012d", SLOT(device) < 0 ? "GPU" : "MIG", GPU(device), atoi(setting("node", "0")), SLOT(device) + 1)
TEXT(nvmlDeviceGetName, "%s%s", is("other", device) ? "NVIDIA L4" : "NVIDIA H100 80GB HBM3", SLOT(device) < 0 ? "" : " MIG 3g.40gb")
TEXT(nvmlDeviceGetSerial, "165%02d%d", atoi(setting("node", "0")), GPU(device))
GETTER(nvmlDeviceGetPowerUsage, uint, watts(device) * 1000)
GETTER(nvmlDeviceGetEnforcedPowerLimit, uint, 700000)
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, uint, 4)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, uint, 8)
GETTER(nvmlDeviceGetMaxPcieLinkGeneration, uint, 5)
GETTER(nvmlDeviceGetMaxPcieLinkWidth, uint, 16)
GETTER(nvmlDeviceGetPcieReplayCounter, uint, 11)
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, 0x4)

int nvmlDeviceGetPciInfo_v3(Device device, struct { char legacy[16]; uint numbers[5]; char bus_id[32]; } *out) {
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", 0x18 + GPU(device));
    return OK;
}

int nvmlDeviceGetTotalEnergyConsumption(Device device, u64 *out) {
    ALIVE(device);
    static double reset_s;
    static int spoilt;
    if (has_fault("garbage", device) && !spoilt++) {
        *out = 0;
    } else if (has_fault("reset", device)) {
        reset_s = reset_s ?: now_s();
        *out = (now_s() - reset_s) * watts(device) * 1000;
    } else {
        *out = 5e12 + now_s() * watts(device) * 1000;
    }
    return OK;
}

int nvmlDeviceGetUtilizationRates(Device device, uint out[2]) {
    ALIVE(device);
    out[0] = is("idle", device) ? 0 : is_healthy() ? 96 : 90 - GPU(device);
    out[1] = 40;
    static int spoilt;
    if (has_fault("garbage", device) && !spoilt++) out[0] = -1U;
    return is("mig", device) ? UNSUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo(Device device, u64 out[3]) {
    ALIVE(device);
    out[0] = 80 * GIB, out[1] = 49 * GIB, out[2] = 31 * GIB;
    return OK;
}

int nvmlDeviceGetClockInfo(Device device, int clock, uint *out) { ALIVE(device); *out = clock != 1 ? 2619 : is("slow", device) ? 1290 : 1755; return OK; }
int nvmlDeviceGetMaxClockInfo(Device device, int clock, uint *out) { *out = 1980; return OK; }
int nvmlDeviceGetPcieThroughput(Device device, int way, uint *out) { ALIVE(device); *out = way ? 2048 : 1024; return OK; }

int nvmlDeviceGetTemperature(Device device, int sensor, uint *out) {
    ALIVE(device);
    misbehave("hang", "crash", device);
    *out = is("slow", device) ? 88 : 65;
    return OK;
}

/* One corrected error every tenth of a second. */
int nvmlDeviceGetTotalEccErrors(Device device, int uncorrected, int aggregate, u64 *out) {
    ALIVE(device);
    *out = uncorrected || aggregate || is_healthy() ? 7 : now_s() * 10;
    return OK;
}

int nvmlDeviceGetNvLinkState(Device device, uint link, int *out) {
    ALIVE(device);
    *out = link != 2;
    return link < LINKS ? OK : INVALID;
}

typedef struct { uint id, scope; long long timestamp, latency; int type, status; u64 value; } Field;

/* Each link sends 1 MiB/s and receives 2; the power cap holds half the time, and heat a quarter. */
int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    ALIVE(device);
    uint first_slowdown = strcmp(setting("driver", "575"), "580.82") >= 0 ? 269 : 251;
    int nvlink5 = atoi(setting("nvlink5", "0"));
    for (Field *field = fields; field < fields + count; field++) {
        uint id = field->id, links = field->scope == -1U ? LINKS : 1;
        field->type = 3, field->status = OK, field->value = 0;
        if (id == 74) field->value = now_s() * 0.5e9;
        else if (id >= 251 && id <= 253 && atoi(setting("driver", "575")) < 575) field->type = 1, field->value = 1;
        else if (id == first_slowdown) field->value = is_healthy() ? 0 : now_s() * 0.25e9;
        else if (id == 76 || id == first_slowdown + 1 || id == first_slowdown + 2) field->value = 5e9;
        else if (id == 82) field->value = 71;
        else if (id >= 142 && id <= 145) field->value = id == 142 ? 3 : 0;
        else if ((id == 138 || id == 139) && !nvlink5) field->value = now_s() * links * 1024 * (id - 137);
        else if ((id == 202 || id == 204) && nvlink5 && links == 1) field->value = now_s() * (1 << 20) * (id - 200) / 2;
        else field->status = UNSUPPORTED;
    }
    return OK;
}

GETTER(nvmlDeviceGetMinorNumber, uint, GPU(device))

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, uint *count, struct { uint pid; u64 bytes; uint ids[2]; } *out) {
    char path[600];
    snprintf(path, sizeof path, "%s/%d", setting("users", "/none"), GPU(device));
    FILE *file = fopen(path, "r");
    uint room = *count, pid;
    for (*count = 0; file && fscanf(file, "%u", &pid) == 1; ++*count)
        if (*count < room) out[*count].pid = pid;
    if (file) fclose(file);
    return *count > room ? TOO_SMALL : OK;
}

int nvmlEventSetCreate(Device **set) { *set = calloc(1, sizeof **set); return OK; }
int nvmlEventSetFree(Device *set) { free(set); return OK; }
int nvmlDeviceRegisterEvents(Device device, u64 types, Device *set) { *set = device; return is("other", device) ? UNSUPPORTED : OK; }

int nvmlEventSetWait_v2(Device *set, struct { Device device; u64 type, data; } *event, uint timeout_ms) {
    static int reported;
    if (!has_fault("xid", *set) || reported++) return TIMEOUT;
    event->device = *set, event->type = 0x8, event->data = 48;
    return OK;
}

#ifndef OLD_DRIVER
GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, is("slow", device) ? 0x424 : 0x404)
GETTER(nvmlDeviceGetMaxMigDeviceCount, uint, 7)
GETTER(nvmlDeviceGetGpuInstanceId, uint, SLOT(device) + 1)
GETTER(nvmlDeviceGetComputeInstanceId, uint, 0)

int nvmlDeviceGetMigMode(Device device, uint *current, uint *pending) { *current = *pending = is("mig", device); return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, uint slot, Device *out) {
    *out = device + 100 * (slot + 1);
    return slot == 0 || slot == 3 ? OK : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, struct { uint version; u64 total, reserved, free, used; } *out) {
    ALIVE(device);
    out->total = (SLOT(device) < 0 ? 80 : 40) * GIB;
    out->used = (SLOT(device) < 0 ? 30 : 10 + SLOT(device)) * GIB;
    return is("mig", device) && SLOT(device) < 0 ? DENIED : OK;
}

typedef struct { double at_s; uint instance; Device device; } GpmSample;
typedef struct { uint id; int status; double value; char *names[3]; } GpmMetric;

int nvmlGpmQueryDeviceSupport(Device device, uint out[2]) { ALIVE(device); out[1] = !is("other", device); return OK; }
int nvmlGpmSampleAlloc(GpmSample **out) { *out = calloc(1, sizeof **out); return OK; }
int nvmlGpmSampleFree(GpmSample *sample) { free(sample); return OK; }

int nvmlGpmMigSampleGet(Device device, uint instance, GpmSample *out) {
    ALIVE(device);
    *out = (GpmSample){now_s(), instance, device};
    return has_fault("gpm", device) ? DENIED : OK;
}
int nvmlGpmSampleGet(Device device, GpmSample *out) { return nvmlGpmMigSampleGet(device, 0, out); }

/* An interval that does not start where the last one ended shows an idle GPU. */
int nvmlGpmMetricsGet(struct { uint version, count; GpmSample *first, *second; GpmMetric metrics[]; } *request) {
    static double covered_to_s[MOST_GPUS][8];
    GpmSample *first = request->first, *second = request->second;
    if (second->at_s - first->at_s <= 0.1) return INVALID;
    double *covered = &covered_to_s[GPU(first->device)][first->instance];
    int chained = !*covered || *covered == first->at_s;
    *covered = second->at_s;
    static const double VALUES[22] = {[2] = 80, [3] = 30, [5] = 55.5, [10] = 45, [20] = 100, [21] = 200};
    for (GpmMetric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->status = metric->id < 22 ? OK : UNSUPPORTED;
        metric->value = chained && metric->id < 22 ? VALUES[metric->id] - first->instance : 0;
    }
    return OK;
}
#endif
