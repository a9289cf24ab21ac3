# Each engine gets an environment of its own, here.
tvm = apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.16
tract = tract==0.23.9
opencv = opencv-python-headless==5.1.0.95

all: environments/tvm environments/tract environments/opencv

environments/%:
	python3 -m venv $@
	$@/bin/pip install -q numpy onnx ml_dtypes $($*)
