#!/usr/bin/env bash
# Installs a wheel into a fresh Debian, as docs/mali.md says, and runs `jaxgemm selftest` there.
#
#   scripts/selftest_in_debian.sh rusticl WHEEL [OPTION...]   Debian 13: a Mali's kernels, on Mesa's CPU driver
#   scripts/selftest_in_debian.sh aarch64 WHEEL [OPTION...]   Debian 12 for a Cortex-A76, under qemu: PoCL
#
# Needs root and Debian's mmdebstrap; for aarch64 also arch-test, and qemu-user-static registered with binfmt_misc.
set -euo pipefail
(($# >= 2)) || { sed -n '2,7s/^# \?//p' "$0"; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/given"
case $1 in
rusticl)
    suite=trixie architecture=amd64 machine=x86_64 python=3.13 packages=mesa-opencl-icd
    settings="RUSTICL_ENABLE=llvmpipe RUSTICL_FEATURES=fp16 JAXGEMM_OPENCL_AS='Mali-G610 (Panfrost)'"
    ;;
aarch64)
    suite=bookworm architecture=arm64 machine=aarch64 python=3.11 packages=pocl-opencl-icd settings=""
    ;;
*) echo "Unknown system: $1" >&2; exit 2 ;;
esac

# Fetched out here, so that the new system needs none of this one's network settings.
python3 -m pip download --quiet --dest "$work/given" --only-binary :all: --python-version $python \
    --platform={manylinux2014,manylinux_2_{24..28}}_$machine "$2"
mmdebstrap --quiet --variant=essential --architectures=$architecture --include=mount,python3-venv,$packages \
    $suite "$work/root"
mv "$work/given" "$work/root"

# Arm's programs find out what the CPU can do from this file, and qemu shows them the host's.
printf 'processor\t: %d\nFeatures\t: fp asimd aes crc32 atomics fphp asimdhp asimdrdm asimddp
CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0b\nCPU revision\t: 0\n\n' \
    $(seq 0 $(($(nproc) - 1))) >"$work/root/cpuinfo"
cat >"$work/root/run-selftest" <<EOF
set -e
mount -t proc proc /proc
mount -t sysfs sysfs /sys
[ $machine != aarch64 ] || mount --bind /cpuinfo /proc/cpuinfo
python3 -m venv /venv
/venv/bin/pip install --quiet --no-compile --no-index --find-links /given jaxgemm
$settings /venv/bin/jaxgemm selftest --backend opencl "\$@"
EOF
unshare --mount env -i HOME=/root PATH=/usr/sbin:/usr/bin QEMU_CPU=cortex-a76 chroot "$work/root" sh /run-selftest "${@:3}"
