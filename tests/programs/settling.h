// Whether an on-demand client has yet to get over its last server.
#pragma once

#if defined TRACY_ON_DEMAND && CLIENT_PROTOCOL >= 76
// Such a client that exits just after a disconnection keeps this private flag set, and then spins
// for ever at the next handshake: see docs/reference/clients.md. An explicit instantiation may
// name it.
bool is_settling();
template <auto flag> struct Peek {
    friend bool is_settling() { return TracyIsConnected || tracy::GetProfiler().*flag; }
};
template struct Peek<&tracy::Profiler::m_symbolsBusy>;
#else
bool is_settling() { return false; }
#endif
