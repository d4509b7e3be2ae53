// Times 20 frames of buffer fills on the first Vulkan device, through Tracy's Vulkan header. Each
// frame is a zone "submit" on the CPU, and a zone "pass" around a zone "fill" on the GPU.

#include <cstdio>
#include <cstdlib>
#include <vulkan/vulkan.h>

#include <tracy/TracyVulkan.hpp>

#define CHECK(call)                                                                                \
    if (VkResult result = call; result < 0) {                                                      \
        fprintf(stderr, "%s gave %d\n", #call, result);                                            \
        exit(1);                                                                                   \
    }

struct Gpu {
    VkInstance instance;
    VkPhysicalDevice physical;
    VkDevice device;
    VkQueue queue;
    VkCommandBuffer commands;

    Gpu() {
        VkInstanceCreateInfo instance_info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
        CHECK(vkCreateInstance(&instance_info, nullptr, &instance));
        uint32_t count = 1;
        CHECK(vkEnumeratePhysicalDevices(instance, &count, &physical));

        float priority = 1;
        VkDeviceQueueCreateInfo queue_info{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO};
        queue_info.queueCount = 1;
        queue_info.pQueuePriorities = &priority;
        VkDeviceCreateInfo device_info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
        device_info.queueCreateInfoCount = 1;
        device_info.pQueueCreateInfos = &queue_info;
        CHECK(vkCreateDevice(physical, &device_info, nullptr, &device));
        vkGetDeviceQueue(device, 0, 0, &queue);

        VkCommandPoolCreateInfo pool_info{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
        pool_info.flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
        VkCommandBufferAllocateInfo commands_info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO};
        CHECK(vkCreateCommandPool(device, &pool_info, nullptr, &commands_info.commandPool));
        commands_info.commandBufferCount = 1;
        CHECK(vkAllocateCommandBuffers(device, &commands_info, &commands));
    }

    VkBuffer buffer(VkDeviceSize size) {
        VkBufferCreateInfo buffer_info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO};
        buffer_info.size = size;
        buffer_info.usage = VK_BUFFER_USAGE_TRANSFER_DST_BIT;
        VkBuffer buffer;
        CHECK(vkCreateBuffer(device, &buffer_info, nullptr, &buffer));

        VkMemoryRequirements needs;
        vkGetBufferMemoryRequirements(device, buffer, &needs);
        VkMemoryAllocateInfo memory_info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO};
        memory_info.allocationSize = needs.size;
        memory_info.memoryTypeIndex = __builtin_ctz(needs.memoryTypeBits);
        VkDeviceMemory memory;
        CHECK(vkAllocateMemory(device, &memory_info, nullptr, &memory));
        CHECK(vkBindBufferMemory(device, buffer, memory, 0));
        return buffer;
    }

    template <typename Record> void run(Record record) {
        VkCommandBufferBeginInfo begin_info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
        CHECK(vkBeginCommandBuffer(commands, &begin_info));
        record();
        CHECK(vkEndCommandBuffer(commands));
        VkSubmitInfo submit_info{VK_STRUCTURE_TYPE_SUBMIT_INFO};
        submit_info.commandBufferCount = 1;
        submit_info.pCommandBuffers = &commands;
        CHECK(vkQueueSubmit(queue, 1, &submit_info, VK_NULL_HANDLE));
        CHECK(vkQueueWaitIdle(queue));
    }
};

int main() {
    Gpu gpu;
    VkBuffer buffer = gpu.buffer(8 << 20);
    TracyVkCtx context = TracyVkContext(gpu.physical, gpu.device, gpu.queue, gpu.commands);
    TracyVkContextName(context, "software", 8);

    for (uint32_t frame = 0; frame < 20; frame++) {
        ZoneScopedN("submit");
        gpu.run([&] {
            TracyVkNamedZone(context, pass, gpu.commands, "pass", true);
            TracyVkZoneTransient(context, fill, gpu.commands, "fill", true);
            vkCmdFillBuffer(gpu.commands, buffer, 0, VK_WHOLE_SIZE, frame);
        });
        gpu.run([&] { TracyVkCollect(context, gpu.commands); });
    }
    TracyVkDestroy(context);
}
