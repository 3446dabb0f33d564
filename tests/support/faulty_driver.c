/* A Vulkan driver that passes calls on to lavapipe, claims to be a discrete card, and misbehaves as told.
 *
 *   FAULTY_LIBRARY   the path of lavapipe
 *   FAULTY_VERSION   the driver's version, if not lavapipe's own
 *   FAULTY_FAULT     crash-at-start, hang-at-start, crash, hang, wrong (subtractions add), or lose
 *   FAULTY_LOSSES    with lose: how many devices are lost
 *   FAULTY_AFTER     with lose: after how many dispatches each is
 */

#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DISCRETE_GPU = 2, DEVICE_LOST = -4, DRIVER_PROPERTIES = 1000196000, OP_F_ADD = 129, OP_F_SUB = 131 };

/* The leading fields of Vulkan's structs. */
struct chain { uint32_t type; struct chain *next; };
struct properties { uint32_t api, driver, vendor, device, device_type; };
struct properties2 { struct chain chain; struct properties properties; };
struct driver { struct chain chain; uint32_t id; char name[256], info[256]; };
struct shader { struct chain chain; uint32_t flags; size_t bytes; uint32_t *code; };

static void *(*real_instance_function)(void *, const char *), *(*real_device_function)(void *, const char *);
static void (*real_properties)(void *, struct properties *), (*real_properties2)(void *, struct properties2 *);
static int (*real_create_device)(void *, void *, void *, void *), (*real_submit)(void *, uint32_t, void *, void *);
static int (*real_create_shader)(void *, struct shader *, void *, void *);
static void (*real_dispatch)(void *, uint32_t, uint32_t, uint32_t);
static int devices, dispatches;

static int has_fault(const char *name) {
    const char *fault = getenv("FAULTY_FAULT");
    return fault && !strcmp(fault, name);
}

static void stop_if(const char *crash, const char *hang) {
    if (has_fault(crash)) raise(SIGKILL); /* This leaves no core file. */
    if (has_fault(hang)) sleep(600);
}

static void properties(void *device, struct properties *out) {
    real_properties(device, out);
    out->device_type = DISCRETE_GPU;
}

static void properties2(void *device, struct properties2 *out) {
    real_properties2(device, out);
    out->properties.device_type = DISCRETE_GPU;
    for (struct chain *link = out->chain.next; link && getenv("FAULTY_VERSION"); link = link->next)
        if (link->type == DRIVER_PROPERTIES) snprintf(((struct driver *)link)->info, 256, "%s", getenv("FAULTY_VERSION"));
}

static int create_device(void *adapter, void *info, void *allocator, void *out) {
    devices++;
    dispatches = 0;
    return real_create_device(adapter, info, allocator, out);
}

static int create_shader(void *device, struct shader *info, void *allocator, void *out) {
    struct shader changed = *info;
    changed.code = memcpy(malloc(info->bytes), info->code, info->bytes);
    /* After five words of header, each instruction starts with its length and its opcode. */
    for (size_t at = 5; has_fault("wrong") && at < info->bytes / 4; at += changed.code[at] >> 16)
        if ((changed.code[at] & 0xFFFF) == OP_F_SUB) changed.code[at] += OP_F_ADD - OP_F_SUB;
    int result = real_create_shader(device, &changed, allocator, out);
    free(changed.code);
    return result;
}

static void dispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    dispatches++;
    real_dispatch(commands, x, y, z);
}

static int submit(void *queue, uint32_t count, void *submissions, void *fence) {
    if (dispatches) stop_if("crash", "hang");
    if (has_fault("lose") && devices <= atoi(getenv("FAULTY_LOSSES")) && dispatches > atoi(getenv("FAULTY_AFTER")))
        return DEVICE_LOST;
    return real_submit(queue, count, submissions, fence);
}

static void *device_function(void *device, const char *name);

static void *replaced(const char *name, void *real) {
#define REPLACE(vulkan_name, ours) \
    if (real && !strcmp(name, vulkan_name)) { real_##ours = real; return ours; }
    REPLACE("vkGetPhysicalDeviceProperties", properties)
    REPLACE("vkGetPhysicalDeviceProperties2", properties2)
    REPLACE("vkGetPhysicalDeviceProperties2KHR", properties2)
    REPLACE("vkGetDeviceProcAddr", device_function)
    REPLACE("vkCreateDevice", create_device)
    REPLACE("vkCreateShaderModule", create_shader)
    REPLACE("vkCmdDispatch", dispatch)
    REPLACE("vkQueueSubmit", submit)
    return real;
}

static void *device_function(void *device, const char *name) {
    return replaced(name, real_device_function(device, name));
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    stop_if("crash-at-start", "hang-at-start");
    void *library = dlopen(getenv("FAULTY_LIBRARY"), RTLD_NOW);
    real_instance_function = dlsym(library, "vk_icdGetInstanceProcAddr");
    int (*negotiate)(uint32_t *) = dlsym(library, "vk_icdNegotiateLoaderICDInterfaceVersion");
    return negotiate(version);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    if (!strcmp(name, "vk_icdNegotiateLoaderICDInterfaceVersion")) return vk_icdNegotiateLoaderICDInterfaceVersion;
    if (!strcmp(name, "vk_icdGetPhysicalDeviceProcAddr")) return NULL;
    return replaced(name, real_instance_function(instance, name));
}
