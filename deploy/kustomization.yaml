# The service on Kubernetes, with a bucket of your own:
#   deploy/make-secrets.sh, then put that bucket's settings in deploy/secrets/s3.env
#   kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lifestream

images:
  - name: lifestream
    newName: registry.example.org/lifestream  # where you pushed the image
    newTag: local

resources:
  - kubernetes/namespace.yaml
  - kubernetes/postgres.yaml
  - kubernetes/prefect.yaml
  - kubernetes/dask.yaml

configMapGenerator:
  - {name: settings, envs: [settings.env]}
  - {name: config, files: [lifestream.toml]}

secretGenerator:
  - {name: postgres, envs: [secrets/postgres.env]}
  - {name: prefect-server, envs: [secrets/prefect-server.env]}
  - {name: prefect-client, envs: [secrets/prefect-client.env]}
  - {name: s3, envs: [secrets/s3.env]}
  - {name: dask-tls, files: [secrets/dask.crt, secrets/dask.key]}
