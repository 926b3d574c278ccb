Name: okdctl
Version: %{okdctl_version}
Release: 1
Summary: Adds your own machines to OKD clusters
License: Apache-2.0

%description
The command line of okdctl, which also runs as "oc okd" and "kubectl okd".

%install
"%{deploy}/stage" "%{program}" "%{buildroot}/usr"

%files
%license /usr/share/licenses/%{name}
/usr/bin/okdctl
/usr/bin/kubectl-okd
/usr/share/bash-completion/completions/okdctl
/usr/share/fish/vendor_completions.d/okdctl.fish
/usr/share/zsh/site-functions/_okdctl
%doc /usr/share/man/man1/*
