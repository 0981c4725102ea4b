# `all` builds for the CUDA build of torch in $(PYTHON), with the headers of NVIDIA's wheels, or else of $(CUDA_HOME).
# `nvml` builds the stand-in NVML alone, and needs neither.
PYTHON ?= python3
CUDA_HOME ?= /usr/local/cuda
PREFIX := $(shell $(PYTHON) -c "import sys; print(sys.prefix)")
BUILD ?= $(PREFIX)/fakegpu
SITE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('platlib'))")
INCLUDES := $(SITE)/nvidia/cu13/include $(SITE)/nvidia/nccl/include $(SITE)/torch/include $(CUDA_HOME)/include
CXXFLAGS := -std=c++20 -O2 -g1 -fPIC -Wall -Wno-unused-value -Wno-unused-result

.PHONY: all nvml
all: $(BUILD)/libfakegpu_kernels.so

nvml:
	$(CXX) $(CXXFLAGS) -O0 -shared machine.cpp nvml.cpp -o $(BUILD)/libnvidia-ml.so.1

# Another torch in the same environment means building again.
$(BUILD)/%.o: %.cpp $(wildcard *.h) $(SITE)/torch/version.py
	@mkdir -p $(BUILD)
	$(CXX) $(CXXFLAGS) $(addprefix -isystem ,$(INCLUDES)) -c $< -o $@

$(BUILD)/libfakegpu.so: $(addprefix $(BUILD)/,cuda.o machine.o nccl.o nvml.o)
	$(CXX) -shared $^ -o $@
	ln -sf libfakegpu.so $(BUILD)/libcuda.so.1
	ln -sf libfakegpu.so $(BUILD)/libnvidia-ml.so.1

$(BUILD)/libfakegpu_kernels.so: $(BUILD)/kernels.o $(BUILD)/libfakegpu.so
	$(CXX) -shared $< -o $@ -L$(SITE)/torch/lib -lc10 -lc10_cuda -ltorch_cpu
