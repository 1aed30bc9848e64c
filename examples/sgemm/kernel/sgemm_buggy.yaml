defaults: [sgemm]
source: sgemm_buggy.cu
