Name: okdctl-agent
Version: %{okdctl_version}
Release: 1
Summary: The okdctl node agent
License: Apache-2.0
Requires: systemd

%description
Dials an okdctl controller, and makes this host a worker of its OKD cluster.
Installing it starts and enrols nothing, so it is safe in a golden image.

%install
"%{deploy}/stage" "%{program}" "%{buildroot}/usr"
mkdir -p "%{buildroot}/etc/okdctl"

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
/usr/bin/%{name}
/usr/lib/systemd/system/%{name}.service
