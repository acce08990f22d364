# packaging/build defines checkout, binary and binary_version.
Name: vhost-user-vram
Version: %{binary_version}
Release: 1
Summary: Virtual machine disks kept in GPU memory
License: Apache-2.0

%global debug_package %{nil}
%global _build_id_links none
%global __os_install_post %{nil}
%global _binary_payload w6.gzdio
%global __requires_exclude_from ^/usr/share/

%description
A vhost-user-blk back end for QEMU and cloud-hypervisor, for scratch volumes
and fast ephemeral guest swap. It can also give the host itself a block
device, through ublk.

%install
"%{checkout}/packaging/lay-out" "%{binary}" "%{buildroot}" usr/lib
install -D -m 644 "%{checkout}/LICENSE" "%{buildroot}/usr/share/licenses/%{name}/LICENSE"

# The scripts are those of the .deb, and are given the argument that dpkg would give them.
%post
set -- configure
%include %{checkout}/packaging/debian/postinst

%preun
[ "$1" = 0 ] || exit 0
set -- remove
%include %{checkout}/packaging/debian/prerm

%postun
[ "$1" = 0 ] || exit 0
set -- remove
%include %{checkout}/packaging/debian/postrm

%files
/usr/bin/%{name}
%dir /etc/%{name}
%config(noreplace) /etc/%{name}/*
%config(noreplace) /etc/libvirt/hooks/qemu.d/%{name}
/usr/lib/systemd/system/%{name}*
/usr/lib/systemd/system/*.target.*/*
/usr/lib/systemd/user/*
/usr/lib/sysusers.d/*
/usr/lib/tmpfiles.d/*
/usr/lib/udev/rules.d/*
/usr/share/%{name}
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/qemu/vhost-user/*
%doc /usr/share/doc/%{name}
%doc /usr/share/man/man1/*
%license /usr/share/licenses/%{name}
