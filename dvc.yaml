# A stage's deps are its data, then its own modules, then the library code that those import.
# A .sha256 file stands for the part of a table that the stage uses: see pipeline/base/paths.py.
# tests/unit/pipeline/test_declarations.py rejects missing and surplus deps and params.
stages:
  demo:
    cmd: python -m stages.demo
    params: [demo, data.seed, data.path, data.features]
    deps: [stages/demo.py, src/gzsl/pipeline/demo.py, src/gzsl/pipeline/base,
           src/gzsl/config/data.py, src/gzsl/config/schema.py, src/gzsl/datasets/demo.py,
           src/gzsl/datasets/schema.py, src/gzsl/datasets/splits.py, src/gzsl/errors.py,
           src/gzsl/io]
    outs: [data/demo/letters]

  survey:
    cmd: python -m stages.survey
    always_changed: true
    params: [data.path, data.unlabelled, language.model]
    deps: [stages/survey.py, src/gzsl/pipeline/survey.py, src/gzsl/pipeline/base,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/readers,
           src/gzsl/datasets/schema.py, src/gzsl/datasets/survey.py, src/gzsl/errors.py,
           src/gzsl/io]
    outs:
      - data/survey.json: {cache: false, persist: true}

  split:
    cmd: python -m stages.split
    params: [data, language.model, backbone.keep]
    deps: ["${data.path}", "${data.classes}", "${data.features}", "${backbone.keep}",
           data/survey.json, data/demo/letters,
           stages/split.py, src/gzsl/pipeline/split.py, src/gzsl/pipeline/base,
           src/gzsl/config/data.py, src/gzsl/config/language.py, src/gzsl/config/schema.py,
           src/gzsl/datasets, src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/io, src/gzsl/runtime]
    outs: [data/split]

  extract:
    foreach:
      pretrained: {weights: "${backbone.weights}", reuse: data/split/images.sha256}
      tuned: {weights: models/highres, reuse: data/features/pretrained}
    do:
      cmd: python -m stages.extract ${key}
      params: [backbone.name, backbone.weights, backbone.keep, finetune_highres.size, runtime.precision]
      deps: [data/split/images.sha256, "${item.weights}", "${item.reuse}",
             stages/extract.py, src/gzsl/pipeline/extract.py, src/gzsl/pipeline/base,
             src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/schema.py,
             src/gzsl/datasets/shards.py, src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/io,
             src/gzsl/runtime]
      outs: ["data/features/${key}"]

  extract_language:
    cmd: python -m stages.extract_language
    params: [language.model, runtime.precision]
    deps: [data/split/images.sha256, data/split/language.json,
           stages/extract_language.py, src/gzsl/pipeline/extract_language.py,
           src/gzsl/pipeline/base,
           src/gzsl/config/language.py, src/gzsl/config/schema.py,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/schema.py,
           src/gzsl/datasets/shards.py, src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/io,
           src/gzsl/runtime]
    outs: [data/features/language, models/language]

  describe:
    cmd: python -m stages.describe
    params: [language.prompt, runtime.precision]
    deps: [data/split, data/features/language, models/language,
           stages/describe.py, src/gzsl/pipeline/describe.py, src/gzsl/pipeline/base,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/sampling.py,
           src/gzsl/datasets/schema.py, src/gzsl/datasets/sentences.py,
           src/gzsl/datasets/shards.py, src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/io,
           src/gzsl/metrics, src/gzsl/runtime]
    outs: [data/described.parquet, data/tuning_classes.sha256, data/sentences.safetensors]

  train_lowres:
    cmd: python -m stages.train_lowres
    params: [backbone, train_lowres, finetune_highres.size, runtime.precision]
    deps: [data/split/images.sha256, data/tuning_classes.sha256, data/features/pretrained,
           "${backbone.weights}",
           stages/train_lowres.py, src/gzsl/pipeline/train_lowres.py, src/gzsl/pipeline/tuning.py,
           src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/backbone.py, src/gzsl/config/schema.py,
           src/gzsl/config/tuning.py, src/gzsl/datasets/backbone_files.py,
           src/gzsl/datasets/sampling.py, src/gzsl/datasets/schema.py, src/gzsl/datasets/shards.py,
           src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/finetune, src/gzsl/io, src/gzsl/metrics,
           src/gzsl/model_selection, src/gzsl/runtime]
    outs: [models/lowres, results/curves/train_lowres.csv]

  finetune_highres:
    cmd: python -m stages.finetune_highres
    params: [backbone, finetune_highres, runtime.precision]
    deps: [data/split/images.sha256, data/tuning_classes.sha256, data/features/pretrained,
           "${backbone.weights}", "${backbone.keep}", models/lowres,
           stages/finetune_highres.py, src/gzsl/pipeline/finetune_highres.py,
           src/gzsl/pipeline/tuning.py, src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/backbone.py, src/gzsl/config/schema.py,
           src/gzsl/config/tuning.py, src/gzsl/datasets/backbone_files.py,
           src/gzsl/datasets/sampling.py, src/gzsl/datasets/schema.py, src/gzsl/datasets/shards.py,
           src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/finetune, src/gzsl/io, src/gzsl/metrics,
           src/gzsl/model_selection, src/gzsl/runtime]
    outs: [models/highres, results/curves/finetune_highres.csv]

  extract_unlabelled:
    cmd: python -m stages.extract_unlabelled
    params: [data.unlabelled, runtime.precision]
    deps: ["${data.unlabelled}", data/survey.json, data/split/images.sha256, models/highres,
           models/language,
           stages/extract_unlabelled.py, src/gzsl/pipeline/extract_unlabelled.py,
           src/gzsl/pipeline/base,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/class_table,
           src/gzsl/datasets/deduplication.py, src/gzsl/datasets/readers,
           src/gzsl/datasets/schema.py, src/gzsl/datasets/shards.py, src/gzsl/datasets/tabular,
           src/gzsl/encoders, src/gzsl/errors.py, src/gzsl/io, src/gzsl/runtime]
    outs: [data/features/unlabelled]

  cross_validate:
    cmd: python -m stages.cross_validate
    params: [hybrid.folds]
    deps: [data/split/images.sha256, data/described.parquet, data/features/pretrained,
           data/features/tuned, data/features/language,
           stages/cross_validate.py, src/gzsl/pipeline/cross_validate.py, src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/datasets/backbone_files.py,
           src/gzsl/datasets/sampling.py, src/gzsl/datasets/schema.py, src/gzsl/datasets/shards.py,
           src/gzsl/ensemble, src/gzsl/errors.py, src/gzsl/evaluation, src/gzsl/io,
           src/gzsl/metrics, src/gzsl/model_selection, src/gzsl/runtime]
    outs: [results/cross_validation]

  train_hybrid:
    cmd: python -m stages.train_hybrid
    params: [seed, hybrid, runtime.precision]
    deps: [data/split/images.sha256, data/described.parquet, data/features/tuned,
           data/features/language,
           stages/train_hybrid.py, src/gzsl/pipeline/train_hybrid.py, src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/hybrid.py, src/gzsl/config/schema.py,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/sampling.py,
           src/gzsl/datasets/schema.py, src/gzsl/datasets/shards.py, src/gzsl/errors.py,
           src/gzsl/hybrid, src/gzsl/io, src/gzsl/metrics, src/gzsl/model_selection,
           src/gzsl/runtime]
    outs: [models/hybrid, results/curves/train_hybrid.csv]

  synthesize:
    cmd: python -m stages.synthesize
    params: [seed, synthesize]
    deps: [data/described.parquet, models/hybrid,
           stages/synthesize.py, src/gzsl/pipeline/synthesize.py, src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/schema.py, src/gzsl/config/synthesize.py,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/schema.py, src/gzsl/errors.py,
           src/gzsl/hybrid, src/gzsl/io, src/gzsl/metrics, src/gzsl/runtime]
    outs: [data/synthetic.parquet, data/synthetic_language.parquet]

  train_classifier:
    cmd: python -m stages.train_classifier
    params: [seed, hybrid.folds, synthesize, train_classifier]
    deps: [data/split/images.sha256, data/described.parquet, data/features/tuned,
           data/features/language, data/features/unlabelled, data/sentences.safetensors,
           data/synthetic.parquet, data/synthetic_language.parquet, models/highres,
           models/language, models/hybrid,
           stages/train_classifier.py, src/gzsl/pipeline/train_classifier.py,
           src/gzsl/pipeline/assembly.py, src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/schema.py, src/gzsl/config/synthesize.py,
           src/gzsl/config/train_classifier.py, src/gzsl/datasets/backbone_files.py,
           src/gzsl/datasets/sampling.py, src/gzsl/datasets/schema.py,
           src/gzsl/datasets/sentences.py, src/gzsl/datasets/shards.py, src/gzsl/ensemble,
           src/gzsl/errors.py, src/gzsl/hybrid, src/gzsl/incremental, src/gzsl/inference,
           src/gzsl/io, src/gzsl/metrics, src/gzsl/model, src/gzsl/model_selection,
           src/gzsl/runtime]
    outs: [models/evaluated, models/baseline.safetensors, results/calibration.json, results/folds.parquet]

  release:
    cmd: python -m stages.release
    params: [seed, hybrid, synthesize, train_classifier, runtime.precision]
    deps: [data/split/images.sha256, data/split/release.parquet, data/described.parquet,
           data/features/tuned, data/features/language, data/features/unlabelled,
           data/sentences.safetensors, models/highres, models/language, models/evaluated,
           stages/release.py, src/gzsl/pipeline/release.py, src/gzsl/pipeline/assembly.py,
           src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/hybrid.py, src/gzsl/config/schema.py,
           src/gzsl/config/synthesize.py, src/gzsl/config/train_classifier.py,
           src/gzsl/datasets/backbone_files.py, src/gzsl/datasets/sampling.py,
           src/gzsl/datasets/schema.py, src/gzsl/datasets/sentences.py,
           src/gzsl/datasets/shards.py, src/gzsl/ensemble, src/gzsl/errors.py, src/gzsl/hybrid,
           src/gzsl/incremental, src/gzsl/inference, src/gzsl/io, src/gzsl/metrics, src/gzsl/model,
           src/gzsl/model_selection, src/gzsl/runtime]
    outs: [models/gzsl]

  evaluate:
    cmd: python -m stages.evaluate
    deps: [data/split/images.sha256, data/described.parquet, data/features/tuned,
           data/features/language, models/evaluated, models/baseline.safetensors,
           results/folds.parquet, results/cross_validation,
           stages/evaluate.py, src/gzsl/pipeline/evaluate.py, src/gzsl/pipeline/base,
           src/gzsl/classifiers, src/gzsl/config/schema.py, src/gzsl/config/synthesize.py,
           src/gzsl/config/train_classifier.py, src/gzsl/datasets/backbone_files.py,
           src/gzsl/datasets/sampling.py, src/gzsl/datasets/schema.py,
           src/gzsl/datasets/sentences.py, src/gzsl/datasets/shards.py, src/gzsl/ensemble,
           src/gzsl/errors.py, src/gzsl/evaluation, src/gzsl/hybrid, src/gzsl/incremental,
           src/gzsl/inference, src/gzsl/io, src/gzsl/metrics, src/gzsl/model,
           src/gzsl/model_selection, src/gzsl/runtime]
    outs:
      - results/metrics.json: {cache: false}
      - results/fingerprints.json: {cache: false}
      - results/predictions.parquet
      - results/details.json
      - results/curves/seen_unseen.csv

  report:
    cmd: python -m stages.report
    params: [seed, demo, data, language, backbone, train_lowres, finetune_highres, hybrid,
             synthesize, train_classifier, runtime.precision]
    deps: [data/split, data/features/pretrained, data/features/tuned, data/features/language,
           data/features/unlabelled, data/synthetic.parquet, data/synthetic_language.parquet,
           models/highres, models/evaluated, results/metrics.json, results/details.json,
           results/calibration.json, results/predictions.parquet, results/cross_validation,
           results/curves/train_lowres.csv, results/curves/finetune_highres.csv,
           results/curves/train_hybrid.csv, results/curves/seen_unseen.csv,
           stages,
           src]
    outs: [results/report.html, results/report.md]

metrics:
  - results/metrics.json
  - results/fingerprints.json

plots:
  - results/curves/seen_unseen.csv: {x: U, y: S, title: Seen against unseen accuracy}
  - results/curves/train_lowres.csv: {x: step, y: loss, title: Training at low resolution}
  - results/curves/finetune_highres.csv: {x: step, y: loss, title: Fine-tuning at high resolution}
  - results/curves/train_hybrid.csv: {x: step, y: loss, title: Training the hybrid}

artifacts:
  gzsl:
    path: models/gzsl
    type: model
    desc: Backbone, embedding and calibrated classifier; all that `gzsl predict` needs
