Name: okdctl-controller
Version: %{okdctl_version}
Release: 1
Summary: The okdctl controller
License: Apache-2.0
Requires: systemd
Requires(post): systemd

%description
Serves okdctl's agents and operators, and runs their operations on one OKD cluster.

%install
"%{deploy}/stage" "%{program}" "%{buildroot}/usr"
install -D --mode=644 "%{deploy}/controller/controller.env" "%{buildroot}/etc/okdctl/controller.env"

%post
systemd-sysusers %{name}.conf

%preun
if [ "$1" = 0 ]; then
    systemctl --quiet disable %{name}.service || :
    if [ -d /run/systemd/system ]; then systemctl stop %{name}.service || :; fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" != 0 ]; then systemctl try-restart --no-block %{name}.service || :; fi
fi

%files
%license /usr/share/licenses/%{name}
%dir /etc/okdctl
%config(noreplace) /etc/okdctl/controller.env
/usr/bin/%{name}
/usr/lib/systemd/system/%{name}.service
/usr/lib/sysusers.d/%{name}.conf
/usr/share/okdctl
