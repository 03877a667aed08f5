#!/usr/bin/env bash
# Builds vLLM from its source package, for any x86 CPU with AVX2, in the virtual environment that
# is the working directory. The published wheel holds no CPU kernels.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
release=vllm-0.35.0

# The headers in shim/ follow this release's private structures.
micromamba create -q -y -p "$PWD/dnnl" --override-channels -c conda-forge 'onednn=3.13.4=omp*'

# `pip download` would start vLLM's own build.
index=${PIP_INDEX_URL:-$(bin/python -m pip config get global.index-url 2>/dev/null || echo https://pypi.org/simple)}
bin/python - "${index%/}/vllm/" "$release.tar.gz" <<'PYTHON'
import re, sys, urllib.parse, urllib.request
page, name = sys.argv[1:]
links = urllib.request.urlopen(page, timeout=300).read().decode()
link = re.search(f'href="([^"#]*{re.escape(name)})[#"]', links)[1]
urllib.request.urlretrieve(urllib.parse.urljoin(page, link), name)
PYTHON
mkdir source
tar xzf $release.tar.gz -C source --strip-components 1
rm $release.tar.gz
echo ../../../source >"$(echo lib/python3*/site-packages)/vllm.pth"

# Use the runner without Triton that vLLM has for Arm, and one library on every x86 CPU.
sed -i 's/if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/if False:/
  s/return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86/return not HAS_TRITON/
  s/import vllm._C_AVX\(2\|512\) /import vllm._C /' source/vllm/platforms/cpu.py

# Each head size is compiled separately, so keep only two.
sed -i 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [32, 64]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' \
    source/csrc/cpu/generate_cpu_attn_dispatch.py
(cd source/csrc/cpu && ../../../bin/python generate_cpu_attn_dispatch.py)

make -s -f "$here/kernels.mk" -j"$(nproc --all)" HERE="$here"
rm -r build
