# `build` defines package_version, tree and file_list. The files are ready, so nothing may rework them.
%global __os_install_post %{nil}
%global _build_id_links none
%global debug_package %{nil}

Name: tracyd
Version: %{package_version}
Release: 1
Summary: Profiling daemon for the Tracy viewer
License: (MIT OR Apache-2.0) AND (MIT OR GPL-2.0-only)
Requires(post): /usr/bin/systemd-sysusers

%description
tracyd samples the stacks of running programs, traces their context switches,
merges in the events of their own Tracy clients, and serves it all to the
unmodified Tracy viewer.

Its service lets users profile their own programs without root, and keeps the
stacks of all threads when a program crashes.

%install
cp -a '%{tree}/etc' '%{tree}/usr' '%{buildroot}'

%files -f %{file_list}

%post
systemd-sysusers tracyd.conf
# A unit that the administrator has disabled stays so.
if [ "$1" = 1 ]; then
    systemctl enable --quiet tracyd.socket tracyd.service || :
fi
# The socket stays open through an upgrade, so a caller waits for the new service.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if systemctl is-enabled --quiet tracyd.service; then
        systemctl start tracyd.socket || :
        systemctl restart tracyd.service || :
    else
        systemctl try-restart tracyd.service || :
    fi
fi

%preun
if [ "$1" = 0 ]; then
    systemctl disable --quiet tracyd.socket tracyd.service || :
    if [ -d /run/systemd/system ]; then
        systemctl stop tracyd.socket tracyd.service || :
    fi
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi
