// Sends every kind of event that its Tracy client has. tests/support/src/everything.rs says what
// a viewer must then show. With an argument, it prints "done" and waits for the end of its input.

#include <client/TracyCallstack.hpp>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <thread>
#include <tracy/Tracy.hpp>
#include <tracy/TracyC.h>
#include <unistd.h>

// Tracy sends a few events only from its Lua, vsync and ROCm code. These do as that code does.
namespace tracy {

void script_zone() {
    static const char frames[] = "\x14\0\1\7\0\0\0\4\0tick\7\0npc.lua";
    void *payload = tracy_malloc(sizeof frames);
    memcpy(payload, frames, sizeof frames);
    {
        TracyQueuePrepare(QueueType::CallstackAlloc);
        MemWrite(&item->callstackAllocFat.ptr, uint64_t(payload));
        MemWrite(&item->callstackAllocFat.nativePtr, uint64_t(Callstack(8)));
        TracyQueueCommit(callstackAllocFatThread);
    }
    {
        uint64_t location = Profiler::AllocSourceLocation(7, "npc.lua", "script");
        TracyQueuePrepare(QueueType::ZoneBeginAllocSrcLocCallstack);
        MemWrite(&item->zoneBegin.time, Profiler::GetTime());
        MemWrite(&item->zoneBegin.srcloc, location);
        TracyQueueCommit(zoneBeginThread);
    }
    TracyQueuePrepare(QueueType::ZoneEnd);
    MemWrite(&item->zoneEnd.time, Profiler::GetTime());
    TracyQueueCommit(zoneEndThread);
}

void vsync() {
    TracyLfqPrepare(QueueType::FrameVsync);
    MemWrite(&item->frameVsync.id, uint32_t(5));
    MemWrite(&item->frameVsync.time, Profiler::GetTime());
    TracyLfqCommit;
}

void annotate_gpu_zone(uint8_t context, uint16_t query) {
#if CLIENT_PROTOCOL >= 76
    void *name = memcpy(tracy_malloc(5), "waves", 5);
    QueueItem *item = Profiler::QueueSerial();
    MemWrite(&item->hdr.type, QueueType::GpuAnnotationName);
    MemWrite(&item->gpuAnnotationNameFat.context, context);
    MemWrite(&item->gpuAnnotationNameFat.noteId, int64_t(3));
    MemWrite(&item->gpuAnnotationNameFat.ptr, uint64_t(name));
    MemWrite(&item->gpuAnnotationNameFat.size, uint16_t(5));
    Profiler::QueueSerialFinish();

    item = Profiler::QueueSerial();
    MemWrite(&item->hdr.type, QueueType::GpuZoneAnnotation);
    MemWrite(&item->zoneAnnotation.noteId, int64_t(3));
    MemWrite(&item->zoneAnnotation.queryId, query);
    MemWrite(&item->zoneAnnotation.thread, GetThreadHandle());
    MemWrite(&item->zoneAnnotation.value, 64.5);
    MemWrite(&item->zoneAnnotation.context, context);
    Profiler::QueueSerialFinish();
#endif
}

} // namespace tracy

void frames() {
    for (int number = 0; number < 10; number++) {
        FrameMarkStart("audio");
        {
            ZoneScopedNC("frame", 0x102030);
            ZoneText("first", 5);
            ZoneText("second", 6);
            ZoneValue(number);
            {
                ZoneScopedN("inner");
                ZoneName("renamed", 7);
                ZoneColor(0x405060);
                usleep(1000);
            }
            ZoneTransientN(transient, number % 2 ? "odd" : "even", true);
        }
        FrameMarkEnd("audio");
        FrameMarkNamed("physics");
        tracy::vsync();
        if (number == 3) {
            uint32_t pixels[8 * 4] = {};
            FrameImage(pixels, 8, 4, 0, true);
        }
        FrameMark;
    }
}

void other_zones() {
    { ZoneScopedNS("with stack", 8); }
    { ZoneTransientNS(transient, "dynamic with stack", 8, true); }
    TracyCZoneN(zone, "from C", 1);
    TracyCZoneText(zone, "checked", 7);
    TracyCZoneEnd(zone);
    tracy::script_zone();
}

void messages() {
    TracyMessage("copied", 6);
    TracyMessageL("literal");
    TracyMessageC("copied, coloured", 16, 0x112233);
    TracyMessageLC("literal, coloured", 0x112233);
    TracyMessageS("copied, with stack", 18, 8);
    TracyMessageLS("literal, with stack", 8);
    TracyMessageCS("copied, coloured, with stack", 28, 0x112233, 8);
    TracyMessageLCS("literal, coloured, with stack", 0x112233, 8);
    std::string long_text(300, 'x');
    TracyMessage(long_text.data(), long_text.size());
#if CLIENT_PROTOCOL >= 82
    TracyLogString(tracy::MessageSeverity::Error, 0, 0, "an error");
#endif
}

void plots() {
    TracyPlotConfig("integer", tracy::PlotFormatType::Memory, true, false, 0x123456);
    for (int64_t i = 0; i < 3; i++) {
        TracyPlot("integer", i);
        TracyPlot("float", i + 0.5f);
        TracyPlot("double", i + 0.25);
    }
}

void locks() {
    TracyLockableN(std::mutex, queue, "unnamed");
    LockableName(queue, "queue", 5);
    TracySharedLockableN(std::shared_mutex, table, "table");
    table.lock();
    table.unlock();

    queue.lock();
    LockMark(queue);
    table.lock_shared();
    std::thread worker([&] {
#if CLIENT_PROTOCOL >= 69
        tracy::SetThreadNameWithHint("worker", 7);
#else
        tracy::SetThreadName("worker");
#endif
        ZoneScopedN("contend");
        std::shared_lock reading(table);
        std::lock_guard held(queue);
    });
    usleep(5000);
    queue.unlock();
    worker.join();
    table.unlock_shared();
}

void memory() {
    static const char arena[] = "arena";
    auto at = [](uintptr_t address) { return reinterpret_cast<void *>(address); };
    TracyAlloc(at(0x1000), 16);
    TracyAllocS(at(0x2000), 32, 8);
    TracyAlloc(at(0x3000), 5ull << 32);
    TracyFree(at(0x1000));
    TracyFreeS(at(0x2000), 8);

    TracyAllocN(at(0x1000), 16, arena);
    TracyAllocNS(at(0x2000), 32, 8, arena);
    TracyAllocN(at(0x3000), 5ull << 32, arena);
    TracyFreeN(at(0x1000), arena);
    TracyFreeNS(at(0x2000), 8, arena);
#if CLIENT_PROTOCOL >= 74
    TracyMemoryDiscard(arena);
#endif
}

uint64_t allocated_location(const char *name) {
    return tracy::Profiler::AllocSourceLocation(__LINE__, __FILE__, __func__, name, strlen(name));
}

// Each context gets a zone "pass" around a zone "draw". A tick lasts 2 ns.
void gpu() {
    static const ___tracy_source_location_data pass = {"pass", __func__, __FILE__, __LINE__, 0};
    const uint8_t vulkan = 2, calibrated = 1;
    const int64_t ticks[] = {2000, 2100, 2300, 2500};

    ___tracy_emit_gpu_new_context({1000, 2.0f, 0, 0, vulkan});
    ___tracy_emit_gpu_context_name({0, "graphics", 8});
#if CLIENT_PROTOCOL >= 66
    ___tracy_emit_gpu_time_sync({1500, 0});
#endif
#ifdef TRACY_FIBERS
    // This build queues stacks apart from these events, so they could arrive out of order.
    ___tracy_emit_gpu_zone_begin({uint64_t(&pass), 0, 0});
#else
    ___tracy_emit_gpu_zone_begin_callstack({uint64_t(&pass), 8, 0, 0});
#endif
    ___tracy_emit_gpu_zone_begin_alloc({allocated_location("draw"), 1, 0});
    ___tracy_emit_gpu_zone_end({2, 0});
    ___tracy_emit_gpu_zone_end({3, 0});
    for (uint16_t query = 0; query < 4; query++) {
        ___tracy_emit_gpu_time({ticks[query], query, 0});
    }

    ___tracy_emit_gpu_new_context_serial({1000, 2.0f, 1, calibrated, vulkan});
    ___tracy_emit_gpu_context_name_serial({1, "compute", 7});
    ___tracy_emit_gpu_calibration_serial({1500, 1000, 1});
    ___tracy_emit_gpu_zone_begin_serial({uint64_t(&pass), 0, 1});
    ___tracy_emit_gpu_zone_begin_alloc_callstack_serial({allocated_location("draw"), 8, 1, 1});
    ___tracy_emit_gpu_zone_end_serial({2, 1});
    ___tracy_emit_gpu_zone_end_serial({3, 1});
    for (uint16_t query = 0; query < 4; query++) {
        ___tracy_emit_gpu_time_serial({ticks[query], query, 1});
    }
    tracy::annotate_gpu_zone(1, 0);
}

// One zone begins on one thread and ends on another.
void fibers() {
#ifdef TRACY_FIBERS
    static const char job[] = "job";
    TracyFiberEnter(job);
    TracyCZoneN(zone, "migrates", 1);
    TracyFiberLeave;
    std::thread([&] {
        TracyFiberEnter(job);
        TracyCZoneEnd(zone);
        TracyFiberLeave;
    }).join();
#endif
}

int main(int argc, char **) {
    tracy::SetThreadName("game");
    TracyAppInfo("build 42", 8);
#if CLIENT_PROTOCOL >= 82
    TracyParameterSetup(4, "quality", {}, 9);
    TracySectionSetup(2, "levels");
    uint32_t section = TracySectionEnterCategory(2, "level %d", 1);
#else
    TracyParameterSetup(4, "quality", false, 9);
#endif
    frames();
    other_zones();
    messages();
    plots();
    locks();
    memory();
    gpu();
    fibers();
#if CLIENT_PROTOCOL >= 82
    TracySectionLeave(section);
#endif
    if (argc > 1) {
        puts("done");
        fflush(stdout);
        while (getchar() != EOF) {
        }
    }
}
