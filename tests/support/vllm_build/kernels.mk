# vLLM's CPU kernels for AVX2. Its own build wants a newer gcc, and sources from GitHub.
SRC := source/csrc
TORCH := $(firstword $(wildcard lib/python3*/site-packages/torch))
PYINC := $(shell bin/python -c "import sysconfig; print(sysconfig.get_path('include'))")
# An op of any other file (Mamba, speculative decoding) aborts if called: add its file here.
UNITS := cpu_attn torch_bindings dnnl_helper dnnl_kernels cpu_fused_moe utils activation layernorm \
  pos_encoding fp8_quant sampling_kernels block_table input_batch cpu_isa mla_decode
FLAGS := -std=gnu++20 -O1 -w -fPIC -fopenmp -mf16c -mavx2 -DNDEBUG -DVLLM_CPU_EXTENSION \
  -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 \
  -I$(SRC) -I$(HERE)/shim -Idnnl/include -I$(TORCH)/include \
  -I$(TORCH)/include/torch/csrc/api/include -I$(PYINC)
LIBS := -L$(TORCH)/lib -ltorch -ltorch_cpu -lc10 dnnl/lib/libdnnl.so -Wl,-rpath,'$$ORIGIN/../../dnnl/lib'

source/vllm/_C.abi3.so: $(UNITS:%=build/%.o)
	g++ -shared -fopenmp -o $@ $^ $(LIBS)
	LD_LIBRARY_PATH=$(TORCH)/lib ldd -r $@ \
	  | awk '/^undefined symbol: _Z/ {print "void " $$3 "(void){__builtin_trap();}"}' | sort -u > build/absent.c
	g++ -shared -fopenmp -fPIC -o $@ $^ -x c build/absent.c -x none $(LIBS)

build/torch_bindings.o: FLAGS += -O0

build/pch.h.gch:
	mkdir -p build
	printf '#include <torch/all.h>\n#include <immintrin.h>\n' > build/pch.h
	g++ $(FLAGS) -x c++-header build/pch.h -o $@

build/%.o: $(SRC)/cpu/%.cpp build/pch.h.gch
	g++ $(FLAGS) -include build/pch.h -c $< -o $@
